"""The layers that the deep coders share."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import mkldnn

from ..study.errors import EpsiloError

Dropout = Callable[[Tensor, float], Tensor]

_LENGTH = 8.0  # the longer, the more of a clipped gradient goes to the heads
_WORTH_CONVERTING = 32  # rows and columns


def no_dropout(values: Tensor, rate: float) -> Tensor:
    return values


def dropout_from(take: Callable[[int], bytes]) -> Dropout:
    """Return dropout that draws on `take`, to the nearest 1/256 of its rate.

    With a generator that others can predict, such as torch's, one patient's presence would
    visibly shift the masks of everyone after them.
    """

    def dropout(values: Tensor, rate: float) -> Tensor:
        if (dropped := round(rate * 256)) == 0:
            return values
        kept = np.frombuffer(take(values.numel()), dtype=np.uint8) >= dropped
        factors = torch.from_numpy(kept.view(np.uint8)).to(values.device).to(values.dtype)
        return values * factors.mul_(256 / (256 - dropped)).view(values.shape)

    return dropout


def refuse_batch_norm(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            raise EpsiloError(
                f"Layer {name!r} ({type(layer).__name__}) mixes the patients of a batch. Replace "
                "it with GroupNorm or LayerNorm."
            )


def standardise(vectors: Tensor) -> Tensor:
    """Return `vectors` centred, and of one length. No weight or other record has a part in it.

    Otherwise most of a clipped gradient goes on what all records have in common.
    """
    size = vectors.shape[-1]
    return nn.functional.layer_norm(vectors.float(), (size,), eps=1e-6) * (_LENGTH / size**0.5)


def multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `linear` does, through oneDNN where it applies. On AMD that is twice as fast."""
    rows = inputs.flatten(end_dim=-2)
    applies = inputs.is_cpu and mkldnn.is_available() and mkldnn.enabled
    large = min(len(rows), *weight.shape) >= _WORTH_CONVERTING
    if not (applies and large) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs, weight, bias)
    # oneDNN compiles a kernel for each shape, so keep to 16 sizes between powers of two.
    spare = -len(rows) % 2 ** (len(rows).bit_length() - 5)
    padded = nn.functional.pad(rows, (0, 0, 0, spare)) if spare else rows
    outputs = nn.functional.linear(padded.to_mkldnn(), weight, bias).to_dense()
    return (outputs[: len(rows)] if spare else outputs).unflatten(0, inputs.shape[:-1])


class Dense(nn.Linear):
    @classmethod
    def adopt(cls, layer: nn.Linear) -> Self:
        """Return a layer with the very same parameters."""
        dense = cls(layer.in_features, layer.out_features, device="meta")
        dense.weight, dense.bias = layer.weight, layer.bias
        return dense

    def forward(self, input: Tensor) -> Tensor:
        return multiply(input, self.weight, self.bias)

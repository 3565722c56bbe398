"""The layers that the deep coders share."""

from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import mkldnn

from ..study.errors import EpsiloError

Dropout = Callable[[Tensor, float], Tensor]

_LENGTH = 8.0  # the longer, the more of a clipped gradient goes to the heads
# On AMD, torch's usual products leave AVX-512 unused, and oneDNN is twice as fast. With only AVX2
# it is a fifth slower.
_PREFERS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"
_WORTH_ONEDNN = 8  # rows and columns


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
    """Return what `linear` does, through oneDNN where that is faster."""
    rows = inputs.flatten(end_dim=-2)
    applies = _PREFERS_ONEDNN and inputs.is_cpu and mkldnn.is_available() and mkldnn.enabled
    large = min(len(rows), *weight.shape) >= _WORTH_ONEDNN
    if not (applies and large) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs, weight, bias)
    # oneDNN compiles a kernel for each shape, so keep to 16 sizes between powers of two.
    spare = -len(rows) % 2 ** max(0, len(rows).bit_length() - 5)
    padded = nn.functional.pad(rows, (0, 0, 0, spare)) if spare else rows
    outputs = cast(Tensor, _Product.apply(padded, weight, bias))
    return (outputs[: len(rows)] if spare else outputs).unflatten(0, inputs.shape[:-1])


class _Product(torch.autograd.Function):
    """It converts no tensor, and keeps a layer's inputs only if its weights are trained."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _through_onednn(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (gradient,), needs = ctx.saved_tensors, gradients, ctx.needs_input_grad
        return (
            _through_onednn(gradient, weight.T) if needs[0] else None,
            _through_onednn(gradient.T, rows.T) if needs[1] else None,
            gradient.sum(dim=0) if needs[2] else None,
        )


def _through_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """This is the operator that `torch.compile` uses."""
    return cast(Any, torch.ops.mkldnn)._linear_pointwise(rows, weight, bias, "none", [], "")


class Dense(nn.Linear):
    @classmethod
    def adopt(cls, layer: nn.Linear) -> Self:
        """Return a layer with the very same parameters."""
        dense = cls(layer.in_features, layer.out_features, device="meta")
        dense.weight, dense.bias = layer.weight, layer.bias
        return dense

    def forward(self, input: Tensor) -> Tensor:
        return multiply(input, self.weight, self.bias)

"""A coder around a researcher's own module, which turns a report's tokens into a vector."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from ..records.patients import Indices
from ..study import plugins
from ..study.coders import Plugin
from ..study.errors import EpsiloError
from ..study.schema import Study
from .blueprint import Blueprint
from .corpus import Corpus
from .deep import DeepCoder, Reader, Reading, Vocabulary
from .layers import refuse_batch_norm
from .weights import trainable


class PluginCoder(DeepCoder):
    """The module sees one record at a time, so autograd alone gives its gradient, however it is
    written. It is kept in evaluation mode, since torch's own dropout is predictable."""

    def __init__(self, study: Study, settings: Plugin, blueprint: Blueprint) -> None:
        vocabulary = Vocabulary(study, settings, blueprint)
        make = plugins.find("models", settings.name, {}, key="model.name")
        try:
            module = make(vocabulary.size, **settings.options).eval()
            _refuse_layers(module)
            with torch.no_grad():
                _, features = copy.deepcopy(module)(torch.zeros(1, 16, dtype=torch.int64)).shape
        except EpsiloError:
            raise
        except Exception as error:  # a plug-in may raise anything
            raise EpsiloError(
                f"model.name: {settings.name!r} gives no module from [batch, tokens] to "
                f"[batch, features]: {error}"
            ) from error
        super().__init__(study, settings, blueprint, features)
        self.vocabulary, self.module = vocabulary, module

    def prepare(self, corpus: Corpus, records: Indices) -> Reader:
        look_up = self.vocabulary.look_up
        return lambda record, dropout: Reading(self._read(look_up(corpus, record)))

    def _read(self, tokens: Indices) -> Tensor:
        ids = torch.from_numpy(tokens if len(tokens) else np.zeros(1, np.int64))
        with self.mixed_precision():
            vectors = self.module(ids.to(self.kept_codes.device)[None])
        return vectors.reshape(self.heads.in_features).float()  # a wrong shape fails for one record

    @torch.no_grad()
    def require_sound(self) -> None:
        """Raise if the module remembers anything of a record, or draws random numbers.

        A coordinator chooses the weights, so it is tried at large ones too. This spoils them.
        """
        tokens = np.resize(np.arange(self.vocabulary.size), min(64, self.max_tokens))
        for scale in 1, 1e3:
            for parameter in trainable(self.module):
                parameter.mul_(scale)
            held = dict([*self.module.named_parameters(), *self.module.named_buffers()])
            before = {name: tensor.clone() for name, tensor in held.items()}
            first, _, again = (self._read(own) for own in (tokens, tokens[::-2].copy(), tokens))
            for name, tensor in held.items():
                if not torch.equal(tensor, before[name]):
                    raise EpsiloError(f"model.name: {name!r} changes whenever a record is read.")
            if not torch.equal(first.nan_to_num(), again.nan_to_num()):
                raise EpsiloError(
                    "model.name: The module reads one report in two ways. Remove its state or its "
                    "random numbers."
                )


def _refuse_layers(module: nn.Module) -> None:
    refuse_batch_norm(module)
    for name, layer in module.named_modules():
        if getattr(layer, "max_norm", None) is not None:
            raise EpsiloError(
                f"Layer {name!r} has max_norm, by which a record changes its weights."
            )
    for name, parameter in module.named_parameters():
        if parameter.dtype != torch.float32:
            raise EpsiloError(f"{name!r} is not float32. Set model.precision instead.")

"""The multi-task hierarchical self-attention coder (MT-HiSAN) of Gao and others, 2019."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..records.patients import Indices
from ..study.coders import HiSAN
from ..study.schema import Study
from .blueprint import Blueprint
from .corpus import Corpus
from .deep import DeepCoder, Lexicon, Reader, Reading
from .layers import Dense, Dropout


class AttentionCoder(DeepCoder):
    """Words attend to the words of their line, and lines to the lines of their report."""

    def __init__(self, study: Study, settings: HiSAN, blueprint: Blueprint) -> None:
        features = settings.heads * settings.head_width
        super().__init__(study, settings, blueprint, features)
        self.settings, self.lexicon = settings, Lexicon(study, settings, blueprint)
        self.words = Block(self.lexicon.embedding_dim, settings)
        self.lines = Block(features, settings)

    def prepare(self, corpus: Corpus, records: Indices) -> Reader:
        look_up = self.lexicon.look_up
        return lambda record, dropout: Reading(self._read(look_up(corpus, record), dropout))

    def _read(self, tokens: Indices, dropout: Dropout) -> Tensor:
        device, line = self.kept_codes.device, self.settings.line
        if not len(tokens):
            return self.heads.weight.new_zeros(self.heads.in_features)
        distinct, places = np.unique(tokens, return_inverse=True)
        places = np.pad(places, (0, -len(places) % line), constant_values=-1).reshape(-1, line)
        with self.mixed_precision():
            # Embeddings have about unit length, and a block expects unit variance.
            embedded = self.lexicon(torch.from_numpy(distinct).to(device))
            embedded = embedded * math.sqrt(self.lexicon.embedding_dim)
            lines = self.words(embedded, torch.from_numpy(places).to(device), dropout)
            report = self.lines(lines, torch.arange(len(lines), device=device)[None], dropout)
        return report[0].float()


class Block(nn.Module):
    """Self-attention within each group, which one learned query for each head then pools."""

    def __init__(self, inputs: int, settings: HiSAN) -> None:
        super().__init__()
        self._rate = settings.dropout
        self.projection = Dense(inputs, 3 * settings.heads * settings.head_width)
        self.target = nn.Parameter(torch.zeros(settings.heads, settings.head_width))
        nn.init.normal_(self.projection.weight, std=inputs**-0.5)
        nn.init.zeros_(self.projection.bias)

    def forward(self, distinct: Tensor, places: Tensor, dropout: Dropout) -> Tensor:
        """Return [groups, features]. `places` [groups, members] are rows of `distinct`, or -1."""
        (heads, width), (groups, members) = self.target.shape, places.shape
        projected = nn.functional.elu(self.projection(distinct)).view(-1, width)
        # One look-up spreads the distinct items over their places, in the layout that bmm wants.
        slices = torch.arange(3 * heads, device=places.device).view(3, heads, 1, 1)
        rows = places.clamp(min=0) * (3 * heads) + slices
        queries, keys, values = (
            dropout(projected.index_select(0, part.flatten()), self._rate).view(-1, members, width)
            for part in rows
        )
        padding = torch.where(places < 0, -math.inf, 0).to(keys.dtype).repeat(heads, 1)[:, None]
        attention = _softmax(padding.baddbmm(queries, keys.mT, alpha=width**-0.5))
        # The pooled sum is linear in the attended values, so they need never be formed.
        appeal = values.view(heads, -1, width) @ self.target[..., None]
        pooling = padding.baddbmm(appeal.view(-1, 1, members), attention.mT, alpha=width**-0.5)
        pooled = _softmax(pooling) @ attention @ values
        return pooled.view(heads, groups, width).transpose(0, 1).flatten(1)


def _softmax(scores: Tensor) -> Tensor:
    """Over the last axis, which if shorter than the CPU's vectors is ten times faster up front."""
    return scores.movedim(-1, 0).softmax(dim=0).movedim(0, -1).contiguous()

"""The trained encoders, which read a record's words or events in order. Nothing is padded."""

import math

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor, nn

from ..records.words import BUCKETS
from ..study.coders import Network
from ..study.schema import Study
from .glossary import read_glossaries
from .heads import ClassHead, Head, LabelsHead
from .layers import standardise
from .weights import to_tensor

_WINDOW = 3
_POOLED_LENGTH = 8.0  # what `standardise` gives
_MATCH = 9.0  # how strongly a query first attends to one of its own words
_STATE_SHARE = 0.25
_FIRST_GAIN, _PARENT_SHARE, _OWN_SCALE = 8.0, 0.25, 0.3


class Sequence(nn.Module):
    """A token's state depends on it and on earlier ones. Their maxima describe the sequence."""

    def __init__(self, settings: Network, buckets: list[int]) -> None:
        super().__init__()
        self.width, self.rows = settings.width, np.zeros(BUCKETS, np.int64)
        self.rows[buckets] = np.arange(len(buckets)) + 1  # row 0 is for any other token
        self.embedding = nn.Embedding(len(buckets) + 1, self.width, sparse=True)
        nn.init.normal_(self.embedding.weight, std=self.width**-0.5)
        is_recurrent = settings.kind == "lstm"
        self.layer = (nn.LSTM if is_recurrent else nn.Linear)(
            self.width * (1 if is_recurrent else _WINDOW), self.width
        )

    def look_up(self, buckets: np.ndarray) -> Tensor:
        """An empty sequence reads as one unknown token."""
        rows = self.rows[buckets] if len(buckets) else np.zeros(1, np.int64)
        return torch.from_numpy(rows).to(self.embedding.weight.device)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's embedding, of about unit length, and its state."""
        embedded = self.embedding(tokens)
        scaled = embedded * math.sqrt(self.width)
        if isinstance(self.layer, nn.LSTM):
            return embedded, self.layer(scaled)[0]
        windows = nn.functional.pad(scaled, (0, 0, _WINDOW - 1, 0)).unfold(0, _WINDOW, 1)
        return embedded, self.layer(windows.flatten(1)).relu()


def pool(states: Tensor) -> Tensor:
    """Return the maxima and the last state, each of unit length."""
    return standardise(torch.stack([states.amax(dim=0), states[-1]])).flatten() / _POOLED_LENGTH


class LabelAttention(nn.Module):
    """Each code looks through the text with a query that is made of its public description."""

    def __init__(self, study: Study, heads: list[Head], words: list[int], width: int) -> None:
        super().__init__()
        profiles, parents, depths = [], [], []
        for head, glossary in zip(heads, read_glossaries(study), strict=True):
            assert isinstance(head, ClassHead | LabelsHead)
            profiles.append(glossary.profiles[head.kept][:, np.array(words, np.int64)])
            own, depth = np.full(len(head.kept), -1), np.zeros(len(head.kept), np.int64)
            if isinstance(head, LabelsHead):
                own = head.parents + sum(map(len, parents))
                for number, level in enumerate(head.levels):
                    depth[level] = number
            parents.append(own)
            depths.append(depth)
        parent, depth = np.concatenate(parents), np.concatenate(depths)
        described = csr_array(vstack(profiles, format="csr"))
        self._words, self._starts = (
            described.indices.astype(np.int64) + 1,
            described.indptr[:-1].astype(np.int64),
        )
        self._shares = described.data.astype(np.float32)
        self._levels = [np.flatnonzero(depth == number) for number in range(depth.max() + 1)]
        self._parents = [
            np.searchsorted(above, parent[level])
            for above, level in zip(self._levels, self._levels[1:], strict=False)
        ]
        self._order = np.argsort(np.concatenate(self._levels))
        self.own = nn.Parameter(torch.zeros(len(depth), width))
        self.gain = nn.Parameter(torch.tensor(_FIRST_GAIN))

    def forward(self, table: Tensor, embedded: Tensor, states: Tensor) -> Tensor:
        """Return a logit for each code. `table` holds every word's embedding."""
        words, starts, shares = (
            to_tensor(own, table.device) for own in (self._words, self._starts, self._shares)
        )
        # Only the words' directions count, and they learn nothing here, or matches would be lost.
        known = nn.functional.normalize(table.detach()[words], dim=1)
        described = nn.functional.embedding_bag(
            torch.arange(len(words), device=table.device),
            known,
            starts,
            mode="sum",
            per_sample_weights=shares,
        )
        queries = described + _OWN_SCALE * self.own
        values = nn.functional.normalize(embedded.detach(), dim=1)
        values = values + _STATE_SHARE * standardise(states) / _POOLED_LENGTH
        contexts: list[Tensor] = []
        for level, parents in zip(self._levels, [None, *self._parents], strict=True):
            own = queries[torch.from_numpy(level)]
            own = own if parents is None else own + _PARENT_SHARE * contexts[-1][parents]
            contexts.append((_MATCH * own @ values.T).softmax(dim=1) @ values)
        return self.gain * (queries * torch.cat(contexts)[torch.from_numpy(self._order)]).sum(dim=1)

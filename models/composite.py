"""The model of every study that is not one code for each task from a report alone.

Its encoders' features are put side by side, and each task's head reads them all. With only the
fixed encoders it is linear. A `Network` adds trained ones, and a dense layer over everything.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ..records.cells import Numbers
from ..records.patients import Indices, Patients
from ..study.coders import Network
from ..study.schema import Study
from .blueprint import MAX_WORD_WEIGHTS, Blueprint
from .corpus import Corpus
from .deep import Reader, Reading
from .features import Features, Rows
from .heads import ClassHead, build_heads
from .layers import Dropout, no_dropout
from .scores import Loss, Scores
from .sequences import LabelAttention, Sequence, pool

_LARGEST_WEIGHT = 1e3
_BIAS_SCALE, _BIAS_SCALE_BESIDE_WORDS = 0.5, 0.15
_LAST_SCALE, _LAST_SCALE_FOR_TEXT = 0.7, 3.0


def _limit_size(features: int, outputs: int) -> None:
    if features * outputs > 2 * MAX_WORD_WEIGHTS:
        raise ValueError(f"Features times codes is over {2 * MAX_WORD_WEIGHTS:,}")


class Composite(nn.Module):
    def __init__(self, study: Study, blueprint: Blueprint) -> None:
        super().__init__()
        self.features, self.heads = Features(study, blueprint), build_heads(study, blueprint)
        self.widths = [len(head.start) for head in self.heads]
        firsts = np.cumsum([0, *self.widths])
        self.start = np.concatenate([head.start for head in self.heads])
        self.scored = np.concatenate([firsts[h.number] + h.scored for h in self.heads])
        self.bias_scales = np.zeros(len(self.start))
        self.bias_scales[np.concatenate([firsts[h.number] + h.biased for h in self.heads])] = (
            _BIAS_SCALE_BESIDE_WORDS if self.features.has_words else _BIAS_SCALE
        )
        _limit_size(self.features.size, len(self.scored))
        self.weights = nn.Parameter(torch.zeros(self.features.size, len(self.scored)))
        self.biases = nn.Parameter(torch.zeros(len(self.start)))

    def read_linear(self) -> tuple[Numbers, Numbers]:
        """Return the weights and the biases, held to a size at which nothing overflows."""
        weights, biases = (
            own.detach()
            .nan_to_num()
            .clamp_(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
            .cpu()
            .double()
            .numpy()
            for own in (self.weights, self.biases)
        )
        return weights, self.start + self.bias_scales * biases

    def combine(self, rows: Rows, weights: Numbers, biases: Numbers) -> Tensor:
        outputs = np.tile(biases, (len(rows.along), 1))
        columns = slice(None) if len(self.scored) == len(biases) else self.scored
        outputs[:, columns] += self.features.multiply(rows, weights)
        return torch.from_numpy(outputs)

    def forward(self, corpus: Corpus, records: Indices) -> Tensor:
        """Return [records, outputs]. A row is the same to the last bit whatever the others are."""
        return self.combine(self.features.encode(corpus, records), *self.read_linear())

    def score(self, corpus: Corpus, records: Indices, *, apart: bool = False) -> list[Scores]:
        """Of a study whose tasks are classes."""
        outputs = self(corpus, records).to(self.biases.device).split(self.widths, dim=1)
        pairs = zip(self.heads, outputs, strict=True)
        return [head.score(own) for head, own in pairs if isinstance(head, ClassHead)]

    def teach(self, patients: Patients) -> Loss:
        losses = [head.teach(patients) for head in self.heads]

        def total(outputs: Tensor, records: Indices) -> Tensor:
            pairs = zip(losses, outputs.split(self.widths, dim=1), strict=True)
            return torch.stack([loss(own, records) for loss, own in pairs]).sum(dim=0)

        return total


class DeepComposite(Composite):
    """It reads one record at a time, for the reason that `deep.py` gives."""

    def __init__(self, study: Study, settings: Network, blueprint: Blueprint) -> None:
        super().__init__(study, blueprint)
        self._settings, words, width = settings, list(blueprint.words), settings.width
        self.text = Sequence(settings, words) if study.data.text else None
        self.events = Sequence(settings, list(blueprint.events)) if study.data.events else None
        self._scale = _LAST_SCALE_FOR_TEXT if study.data.text else _LAST_SCALE
        self._columns = self.features.table.size if self.features.table else 0
        pooled = 2 * width * sum(own is not None for own in (self.text, self.events))
        _limit_size(width + pooled, len(self.scored))
        self.dense = nn.Linear(pooled + self._columns, width)
        self.last = nn.Parameter(torch.zeros(width + pooled, len(self.scored)))
        nn.init.normal_(self.dense.weight, std=0.5)
        self.attention = (
            LabelAttention(study, self.heads, words, width) if settings.label_attention else None
        )
        self.next_word = nn.Linear(width, len(words) + 1) if settings.language_loss else None

    def prepare(self, corpus: Corpus, records: Indices) -> Reader:
        rows, place = self.features.encode(corpus, records), self.biases.new_tensor
        places = {record: row for row, record in enumerate(records.tolist())}
        start, scales = place(self.start), place(self.bias_scales)
        scored = torch.from_numpy(self.scored).to(start.device)

        def read(record: int, dropout: Dropout) -> Reading:
            features = place(self.features.form(rows, places[record]))
            logits, further_loss = self._read(corpus, record, features)
            outputs = (start + scales * self.biases).index_add(0, scored, logits)
            return Reading(outputs, further_loss=further_loss)

        return read

    def _read(self, corpus: Corpus, record: int, features: Tensor) -> tuple[Tensor, Tensor | float]:
        logits, vectors, loss = features @ self.weights, [features[: self._columns]], 0.0
        if self.events is not None:
            vectors.append(pool(self.events(self.events.look_up(corpus.events[record]))[1]))
        if self.text is not None:
            tokens = self.text.look_up(corpus.words[record][: self._settings.max_tokens])
            embedded, states = self.text(tokens)
            vectors.append(pool(states))
            if self.attention is not None:
                logits = logits + self.attention(self.text.embedding.weight, embedded, states)
            if self.next_word is not None and len(tokens) > 1 and torch.is_grad_enabled():
                surprise = nn.functional.cross_entropy(self.next_word(states[:-1]), tokens[1:])
                loss = self._settings.language_loss * surprise
        hidden = self.dense(torch.cat(vectors)).tanh() / self._settings.width**0.5
        return logits + self._scale * torch.cat([hidden, *vectors[1:]]) @ self.last, loss

    def forward(self, corpus: Corpus, records: Indices) -> Tensor:
        distinct, places = np.unique(records, return_inverse=True)
        read = self.prepare(corpus, distinct)
        outputs = [read(record, no_dropout).vector for record in distinct.tolist()]
        return (
            torch.stack(outputs)[places] if outputs else self.biases.new_empty(0, len(self.start))
        )

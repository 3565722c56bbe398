"""What the deep coders share: one vector for each record, and a linear head for each task.

They read one record at a time. That needs no padding, and it is what keeps a patient's gradient
their own. How a matrix product rounds depends on a row's place in its batch, and so on who else is
there; weights that cancel, or a near-tied maximum, can turn that into another gradient altogether.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..records.patients import Indices
from ..records.words import BUCKETS
from ..study.coders import Deep, Embedded
from ..study.schema import Study
from .blueprint import Blueprint
from .corpus import Corpus
from .layers import Dropout, no_dropout
from .pieces import Piece
from .scores import Scores
from .subwords import load_tokenizer

RECORDS_AT_ONCE = 1024


class Reading(NamedTuple):
    vector: Tensor
    complete: Callable[[Sequence[Piece]], Sequence[Piece]] = list
    """Takes what autograd finds of a gradient, and fills in what it could not see."""


Reader = Callable[[int, Dropout], Reading]
"""Reads a record, to the last bit the same whichever others it was prepared with."""


class DeepCoder(nn.Module):
    kept_codes: Tensor

    def __init__(self, study: Study, settings: Deep, blueprint: Blueprint, features: int) -> None:
        super().__init__()
        self.max_tokens, self._is_mixed = settings.max_tokens, settings.precision == "bfloat16"
        kept = blueprint.locate_codes(study)
        self.sizes = [len(codes) for codes in kept]
        self.register_buffer("kept_codes", torch.from_numpy(np.concatenate(kept)), persistent=False)
        self.heads = nn.Linear(features, sum(self.sizes))
        counts = [count for codes in blueprint.codes for count in codes.values()]
        with torch.no_grad():
            self.heads.bias.copy_(torch.tensor(counts).log())

    def prepare(self, corpus: Corpus, records: Indices) -> Reader:
        """Return a reader of `records`, good until the weights change."""
        raise NotImplementedError

    def mixed_precision(self) -> torch.autocast:
        return torch.autocast(self.kept_codes.device.type, torch.bfloat16, self._is_mixed)

    def classify(self, vectors: Tensor) -> list[Scores]:
        logits = self.heads(vectors)
        return [
            Scores(codes.expand(len(logits), -1), own)
            for codes, own in zip(
                self.kept_codes.split(self.sizes), logits.split(self.sizes, dim=1), strict=True
            )
        ]

    def score(self, corpus: Corpus) -> Iterator[tuple[Indices, list[Scores]]]:
        """Yield every record's scores, with no dropout, a batch at a time."""
        for start in range(0, len(corpus.texts), RECORDS_AT_ONCE):
            records = np.arange(start, min(start + RECORDS_AT_ONCE, len(corpus.texts)))
            read = self.prepare(corpus, records)
            vectors = [read(record, no_dropout).vector for record in records.tolist()]
            yield records, self.classify(torch.stack(vectors))


class Lexicon(nn.Embedding):
    """A vector for each token: of a public tokenizer, or for each word that the counts kept."""

    def __init__(self, study: Study, settings: Embedded, blueprint: Blueprint) -> None:
        public, width = study.attachments, settings.embedding
        if public.tokenizer is None:
            self._rows = np.zeros(BUCKETS, dtype=np.int64)  # row 0 is for any other word
            self._rows[list(blueprint.words)] = np.arange(len(blueprint.words)) + 1
        else:
            self._rows = np.arange(load_tokenizer(public.tokenizer).get_vocab_size())
        if public.encoder is not None:
            width = json.loads(public.encoder)["shape"][1]
        super().__init__(int(self._rows.max()) + 1, width, sparse=True)
        self._max_tokens = settings.max_tokens
        with torch.no_grad():
            if public.weights is not None:
                given = safetensors.torch.load(public.weights)["weight"][: len(self.weight)]
                self.weight[: len(given)] = (given - given.mean(dim=0)) / given.std(dim=0).mean()
            self.weight.div_(width**0.5)

    def look_up(self, corpus: Corpus, record: int) -> Indices:
        """Return the row of each token of a record."""
        tokens = corpus.words if corpus.study.attachments.tokenizer is None else corpus.subwords
        return self._rows[tokens[record][: self._max_tokens]]

"""What the deep coders share: one vector for each record, and a linear head for each task.

They read one record at a time. That needs no padding, and it is what keeps a patient's gradient
their own. How a matrix product rounds depends on a row's place in its batch, and so on who else is
there; weights that cancel, or a near-tied maximum, can turn that into another gradient altogether.
"""

import json
import logging
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..records.patients import Indices, Patients
from ..records.words import BUCKETS
from ..study.coders import Deep, Embedded
from ..study.schema import Study
from .blueprint import Blueprint
from .corpus import Corpus
from .layers import Dropout, no_dropout
from .pieces import Piece
from .scores import Loss, Scores, let_abstain, new_penalties, teach_codes
from .subwords import load_tokenizer

_OUT_OF_MEMORY = re.compile("allocate memory|out of memory|ALLOC(ATION)?_FAILED")

_logger = logging.getLogger(__name__)


class Reading(NamedTuple):
    vector: Tensor
    complete: Callable[[Sequence[Piece]], Sequence[Piece]] = list
    """Takes what autograd finds of a gradient, and fills in what it could not see."""
    further_loss: Tensor | float = 0.0
    """One that needs no label."""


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
        self.penalties = new_penalties(study.abstaining_classes)
        self.heads = nn.Linear(features, sum(self.sizes) + study.abstaining_classes)
        counts = [count for codes in blueprint.codes for count in codes.values()]
        with torch.no_grad():
            self.heads.bias.copy_(torch.tensor(counts + [1] * study.abstaining_classes).log())

    def prepare(self, corpus: Corpus, records: Indices) -> Reader:
        """Return a reader of `records`, good until the weights change."""
        raise NotImplementedError

    def mixed_precision(self) -> torch.autocast:
        return torch.autocast(self.kept_codes.device.type, torch.bfloat16, self._is_mixed)

    def classify(self, vectors: Tensor) -> list[Scores]:
        columns = [*self.sizes, self.heads.out_features - sum(self.sizes)]
        *by_task, abstaining = self.heads(vectors).split(columns, dim=1)
        scores = [
            Scores(codes.expand(len(vectors), -1), own)
            for codes, own in zip(self.kept_codes.split(self.sizes), by_task, strict=True)
        ]
        return let_abstain(scores, abstaining, self.penalties)

    def teach(self, patients: Patients) -> Loss:
        return teach_codes(self.classify, patients.labels)

    def score(self, corpus: Corpus, records: Indices, *, apart: bool = False) -> list[Scores]:
        """With `apart`, a record that cannot be read has no finite score, and raises no error."""
        distinct, places = np.unique(records, return_inverse=True)
        read, vectors = self.prepare(corpus, distinct), []
        for record in distinct.tolist():
            try:
                vectors.append(read(record, no_dropout).vector)
            except Exception as error:
                if not apart or is_out_of_memory(error):
                    raise
                _logger.error(f"The model cannot read a record, which counts as wrong: {error}")
                vectors.append(torch.full_like(self.heads.weight[0], math.nan))
        return self.classify(torch.stack(vectors)[places])


def is_out_of_memory(error: Exception) -> bool:
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or bool(_OUT_OF_MEMORY.search(str(error)))


class Vocabulary:
    """Numbers each token: of a public tokenizer, or each word that the counts kept."""

    def __init__(self, study: Study, settings: Deep, blueprint: Blueprint) -> None:
        if (tokenizer := study.attachments.tokenizer) is None:
            self._rows = np.zeros(BUCKETS, dtype=np.int64)  # row 0 is for any other word
            self._rows[list(blueprint.words)] = np.arange(len(blueprint.words)) + 1
        else:
            self._rows = np.arange(load_tokenizer(tokenizer).get_vocab_size())
        self.size, self._max_tokens = int(self._rows.max()) + 1, settings.max_tokens

    def look_up(self, corpus: Corpus, record: int) -> Indices:
        """Return the number of each token of a record."""
        tokens = corpus.words if corpus.study.attachments.tokenizer is None else corpus.subwords
        return self._rows[tokens[record][: self._max_tokens]]


class Lexicon(nn.Embedding):
    """A vector for each token of a vocabulary."""

    def __init__(self, study: Study, settings: Embedded, blueprint: Blueprint) -> None:
        public, vocabulary = study.attachments, Vocabulary(study, settings, blueprint)
        width = json.loads(public.encoder)["shape"][1] if public.encoder else settings.embedding
        super().__init__(vocabulary.size, width, sparse=True)
        self.look_up = vocabulary.look_up
        with torch.no_grad():
            if public.weights is not None:
                given = safetensors.torch.load(public.weights)["weight"][: len(self.weight)]
                self.weight[: len(given)] = (given - given.mean(dim=0)) / given.std(dim=0).mean()
            self.weight.div_(width**0.5)

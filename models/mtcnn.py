"""The multi-task convolutional coder (MT-CNN) of Alawad and others, 2020."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..records.patients import Indices
from ..records.words import BUCKETS, Tokens
from ..study.coders import MTCNN
from ..study.schema import Study
from .blueprint import Blueprint
from .corpus import Corpus
from .scores import Scores
from .subwords import load_tokenizer

PADDING = -1
_LENGTH_STEP = 64
_RECORDS_AT_ONCE = 16


class Batch(NamedTuple):
    tokens: Tensor
    """[records, length]: rows of the embedding, then `PADDING`."""
    kept: Tensor
    """[records, features]: what dropout multiplies each feature by.

    It is an input, because torch's own generator is too weak to hide which patient got which mask.
    """


class ConvolutionalCoder(nn.Module):
    kept_codes: Tensor

    def __init__(self, study: Study, settings: MTCNN, blueprint: Blueprint) -> None:
        super().__init__()
        self.settings = settings
        self.features = settings.filters * len(settings.widths)
        if (tokenizer := study.attachments.tokenizer) is None:
            self._rows = np.zeros(BUCKETS, dtype=np.int64)  # row 0 is for any other word
            self._rows[list(blueprint.words)] = np.arange(len(blueprint.words)) + 1
        else:
            self._rows = np.arange(load_tokenizer(tokenizer).get_vocab_size())
        kept = blueprint.locate_codes(study)
        self.sizes = [len(codes) for codes in kept]
        self.register_buffer("kept_codes", torch.from_numpy(np.concatenate(kept)), persistent=False)

        self.embedding = nn.Embedding(int(self._rows.max()) + 1, settings.embedding)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(settings.embedding, settings.filters, width) for width in settings.widths
        )
        self.heads = nn.Linear(self.features, sum(self.sizes))
        counts = [count for codes in blueprint.codes for count in codes.values()]
        with torch.no_grad():
            self.embedding.weight.mul_(1 / math.sqrt(settings.embedding))
            self.heads.bias.copy_(torch.tensor(counts).log())

    def measure(self, corpus: Corpus) -> Indices:
        """Return the length that each record is padded to: one of a few, whatever its batch."""
        lengths = np.diff(_tokens(corpus).starts).clip(min=1)
        return (-(-lengths // _LENGTH_STEP) * _LENGTH_STEP).clip(max=self.settings.max_tokens)

    def encode(self, corpus: Corpus, record: int, length: int) -> Tensor:
        rows = torch.from_numpy(self._rows[_tokens(corpus)[record][:length]])
        return nn.functional.pad(rows, (0, length - len(rows)), value=PADDING)

    def score(self, corpus: Corpus) -> Iterator[tuple[Indices, list[Scores]]]:
        """Yield every record's scores, with no dropout, a batch at a time."""
        lengths, device = self.measure(corpus), self.kept_codes.device
        order = np.argsort(lengths, kind="stable")
        for start in range(0, len(order), _RECORDS_AT_ONCE):
            records = order[start : start + _RECORDS_AT_ONCE]
            longest = int(lengths[records].max())
            tokens = [self.encode(corpus, record, longest) for record in records]
            kept = torch.ones(len(records), self.features, device=device)
            yield records, self(Batch(torch.stack(tokens).to(device), kept))

    def forward(self, batch: Batch) -> list[Scores]:
        embedded = self.embedding(batch.tokens.clamp(min=0)).transpose(1, 2)
        pooled = []
        for width, convolution in zip(self.settings.widths, self.convolutions, strict=True):
            touches_padding = batch.tokens[:, None, width - 1 :] == PADDING
            windows = convolution(embedded).masked_fill(touches_padding, 0)
            pooled.append(windows.max(dim=2).values.relu())
        logits = self.heads(torch.cat(pooled, dim=1) * batch.kept)
        return [
            Scores(codes.expand(len(logits), -1), own)
            for codes, own in zip(
                self.kept_codes.split(self.sizes), logits.split(self.sizes, dim=1), strict=True
            )
        ]


def _tokens(corpus: Corpus) -> Tokens:
    return corpus.words if corpus.study.attachments.tokenizer is None else corpus.subwords

"""Case-level context: a frozen report coder, and attention over what it made of a tumor's reports.

A report's vector is the coder's log chance of each kept code. There is an attention head for each
task, since the report that gives the site need not be the one that gives the histology.
"""

import math

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from ..records.inputs import CASE, DAY
from ..records.patients import Indices, Patients
from ..study.schema import Study
from .blueprint import Blueprint
from .corpus import Corpus
from .deep import DeepCoder, Reader, Reading
from .layers import Dropout, no_dropout
from .linear import LinearCoder
from .scores import Loss, Scores, teach_codes
from .seating import seat
from .weights import count_weights, read_weights

MOST_REPORTS = 32
"""That one report sees, with itself."""

_WIDTH = 4
_LEAST_LOG_CHANCE = -12.0
_SURENESS_SCALE, _FIRST_SURENESS, _GAIN_SCALE = 4.0, 1.0, 0.3


class CaseCoder(nn.Module):
    """The report coder's weights come first, and travel with the others. They have no gradient."""

    def __init__(self, study: Study, blueprint: Blueprint, report: LinearCoder | DeepCoder) -> None:
        super().__init__()
        self.report, self.frozen = report, count_weights(report)
        self._kept = blueprint.locate_codes(study)
        self.sizes = [len(kept) for kept in self._kept]
        self.layer = _Attention(self.sizes)
        self._known: tuple[Corpus, np.ndarray, Tensor, Indices, Indices] | None = None

    @torch.no_grad()
    def _read_reports(self, corpus: Corpus) -> tuple[Tensor, Indices, Indices]:
        """Return the vectors in case order, each record's place there, and each place's rank."""
        weights = read_weights(self.report).view(np.uint32)
        if self._known and self._known[0] is corpus and np.array_equal(self._known[1], weights):
            return self._known[2:]
        # A report with no date cannot be placed, and is a case of its own.
        ordered = corpus.inputs.with_row_index("row").sort(CASE, DAY, "row")
        ranks = pl.int_range(pl.len()).over(CASE, pl.col(DAY).is_null())
        ordered = ordered.with_columns(turn=ranks, rank=ranks * pl.col(DAY).is_not_null())
        order = ordered["row"].to_numpy().astype(np.int64)
        vectors = self.layer.biases.new_zeros(len(order) + 1, sum(self.sizes))
        for rows in seat(ordered[CASE], ordered["turn"].to_numpy()):
            scores = self.report.score(
                corpus, order[np.where(rows < 0, rows.max(), rows)], apart=True
            )
            chances = [
                own.logits.log_softmax(dim=1)[:, :size]
                for own, size in zip(scores, self.sizes, strict=True)
            ]
            vectors[rows] = torch.cat(chances, dim=1).clamp(min=_LEAST_LOG_CHANCE).float()
        self._known = corpus, weights, vectors, np.argsort(order), ordered["rank"].to_numpy()
        return self._known[2:]

    def prepare(self, corpus: Corpus, records: Indices) -> Reader:
        vectors, places, ranks = self._read_reports(corpus)

        def read(record: int, dropout: Dropout) -> Reading:
            place = places[record]
            seen = vectors[place - min(ranks[place], MOST_REPORTS - 1) : place + 1]
            return Reading(self.layer(seen.clone()))  # a copy is aligned wherever it came from

        return read

    def classify(self, outputs: Tensor) -> list[Scores]:
        return [
            Scores(torch.from_numpy(kept).to(own.device).expand(len(own), -1), own)
            for kept, own in zip(self._kept, outputs.split(self.sizes, dim=1), strict=True)
        ]

    def score(self, corpus: Corpus, records: Indices, *, apart: bool = False) -> list[Scores]:
        distinct, places = np.unique(records, return_inverse=True)
        read = self.prepare(corpus, distinct)
        outputs = [read(record, no_dropout).vector for record in distinct.tolist()]
        return self.classify(torch.stack(outputs)[places])

    def teach(self, patients: Patients) -> Loss:
        return teach_codes(self.classify, patients.labels)


class _Attention(nn.Module):
    """It starts as a mean of the reports' opinions that favours the surest."""

    tasks: Tensor

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        count, codes = len(sizes), sum(sizes)
        owners = torch.from_numpy(np.repeat(np.arange(count), sizes))
        self.register_buffer("tasks", nn.functional.one_hot(owners).float(), persistent=False)
        self.projections = nn.Parameter(0.1 * torch.randn(codes, 2 * count * _WIDTH))
        self.sureness = nn.Parameter(torch.full((count,), _FIRST_SURENESS))
        self.itself = nn.Parameter(torch.zeros(count))
        self.gains = nn.Parameter(torch.zeros(count))
        self.biases = nn.Parameter(torch.zeros(codes))

    def forward(self, reports: Tensor) -> Tensor:
        """`reports` is [reports, codes]. Return the logits of the last."""
        chances = reports.exp()
        queries, keys = (chances @ self.projections).view(len(reports), 2, -1, _WIDTH).unbind(1)
        appeal = (queries[-1] * keys).sum(dim=2) / math.sqrt(_WIDTH)
        appeal = appeal + (chances.square() @ self.tasks) * (_SURENESS_SCALE * self.sureness)
        appeal = torch.cat([appeal[:-1], appeal[-1:] + self.itself])
        shares = appeal.softmax(dim=0) * (1 + _GAIN_SCALE * self.gains)
        return (reports * (shares @ self.tasks.T)).sum(dim=0) + self.biases

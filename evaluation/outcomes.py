"""What became of each record under a model, and the shares that follow from that."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from ..models.corpus import Corpus
from ..models.quality import name_fields
from ..models.saved import Model
from ..records.patients import INAPPLICABLE, Indices, Patients
from .assessment import decide
from .choices import Choices, choose
from .intervals import Numbers, Proportion

Metric = Literal["accuracy", "coverage", "precision", "recall", "jaccard"]
Rows = Indices | slice

EVERYONE = slice(None)


@dataclass(frozen=True)
class Outcomes:
    """Arrays are [records, fields]."""

    model: Model
    patients: Patients
    corpus: Corpus
    choices: Choices
    confidences: Numbers
    automatic: NDArray[np.bool_]
    counted: NDArray[np.bool_]
    right: NDArray[np.bool_]

    @classmethod
    def of(cls, model: Model, patients: Patients, corpus: Corpus | None = None) -> Self:
        choices = choose(model.coder, corpus := corpus or Corpus.of(model.study, patients))
        decided = decide(model.assessment, choices.chances)
        return cls(model, patients, corpus, choices, *decided, *choices.judge(patients.labels))

    @cached_property
    def fields(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(name_fields(self.model.study))}

    def tally(self, metric: Metric, field: int, rows: Rows = EVERYONE) -> tuple[NDArray, NDArray]:
        """Return each record's hits and misses.

        A wrong code is both a false positive and a false negative. An abstention is the latter.
        """
        counted, right = self.counted[rows, field], self.right[rows, field]
        coded, labels = counted & self.automatic[rows, field], self.patients.labels
        due = (
            counted & (labels[rows, field] != INAPPLICABLE) if field < labels.shape[1] else counted
        )
        found, false = coded & right, coded & ~right
        hits, misses = {
            "accuracy": (right, counted & ~right),
            "coverage": (coded, counted & ~coded),
            "precision": (found, false),
            "recall": (found, due & ~found),
            "jaccard": (found, false.astype(int) + (due & ~found)),
        }[metric]
        return hits.astype(np.float64), misses.astype(np.float64)

    def proportion(self, metric: Metric, field: int, rows: Rows = EVERYONE) -> Proportion:
        """A patient's records are not independent, so they count for fewer."""
        hits, misses = self.tally(metric, field, rows)
        inflation = self.clustering(hits, misses, rows)
        return Proportion(hits.sum() / inflation, misses.sum() / inflation)

    def clustering(self, hits: NDArray, misses: NDArray, rows: Rows) -> float:
        """Return the design effect. With few hits or misses it tends to the worst, Kish's."""
        owners = self.patients.grouping.owners[rows]
        hits, sizes = np.bincount(owners, hits), np.bincount(owners, hits + misses)
        if not (total := sizes.sum()):
            return 1.0
        share, worst = hits.sum() / total, sizes @ sizes / total
        spread = np.square(hits - share * sizes).sum()
        return max(1.0, (spread + worst) / (total * share * (1 - share) + 1))

    def count_patients(self, field: int, rows: Rows = EVERYONE) -> int:
        owners = self.patients.grouping.owners[rows][self.counted[rows, field]]
        return int(np.count_nonzero(np.diff(owners, prepend=-1)))

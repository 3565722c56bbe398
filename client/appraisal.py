"""How a model does on a registry's patients, as clipped sums for the gate."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from ..evaluation.choices import Choices, choose
from ..evaluation.histograms import Layout
from ..evaluation.panel import Panel
from ..models.corpus import Corpus
from ..models.design import Coder
from ..privacy.clipping import FIXED, Rule
from ..privacy.counts import RowSum, average_records
from ..privacy.noise import Vector
from ..records.patients import Indices, Patients

_PATIENTS_AT_ONCE = 4096


@dataclass(frozen=True)
class Appraisal:
    """Both methods are `ClippedSum`s, at whatever weights `model` has when they are called."""

    model: Coder
    layout: Layout | Panel
    corpus: Corpus
    patients: Patients

    def quality(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        total = np.zeros(self.layout.size)
        for start in range(0, len(patients), _PATIENTS_AT_ONCE):
            some = patients[start : start + _PATIENTS_AT_ONCE]
            if isinstance(self.layout, Panel):
                vectors = self.layout.describe(self.model, self.corpus, self.patients, some)
            else:
                vectors = self.layout.count(*self._choose(some)) @ self.layout.encoding
            total += RowSum(vectors)(np.arange(len(some)), bound=bound, rule=rule)
        return total

    def retained(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        """Count what an abstaining classifier codes rightly in each task, and then wrongly."""
        choices, labels, owners = self._choose(patients)
        counted, right = (own[:, : labels.shape[1]] for own in choices.judge(labels))
        kept = counted & ~choices.declined
        by_record = csr_array(np.hstack([kept & right, kept & ~right]), dtype=np.float64)
        return average_records(by_record, owners)(np.arange(len(patients)), bound=bound, rule=rule)

    def _choose(self, patients: Indices) -> tuple[Choices, Indices, Indices]:
        """Return the choices, labels and owners of the patients' records."""
        grouping = self.patients.grouping
        records = grouping.records_of(patients)
        return (
            choose(self.model, self.corpus, records, apart=grouping),
            self.patients.labels[records],
            np.repeat(np.arange(len(patients)), grouping.sizes[patients]),
        )

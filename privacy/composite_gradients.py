"""A linear composite's clipped sum, with no gradient formed for any one patient.

A record's gradient is the outer product of its features and its residuals, so its norm is the
product of theirs. A patient's norm is taken to be the mean of their records' norms. That is exact
for one record and never too small for several, and nothing in it can cancel.

A record's outputs are the same to the last bit whoever else is there. What follows is smooth, and
in float64.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ..models.composite import Composite
from ..models.corpus import Corpus
from ..models.features import Rows
from ..records.patients import Indices, Patients
from .clipping import FIXED, Clipper, Rule
from .noise import Vector

MOST_RECORDS = 64
"""Of one patient. Without a limit, running out of memory could show who was sampled."""

_OUTPUTS_AT_ONCE = 2**21
_RECORDS_AT_ONCE = 8192
_ROUNDING = 1e-10  # more than a squared length can lose when the common direction is taken out


@dataclass(frozen=True)
class _Block:
    records: Indices
    owners: Indices
    shares: Vector
    """One over the number of the patient's records."""
    rows: Rows
    squares: Vector


class CompositeGradients:
    def __init__(self, model: Composite, corpus: Corpus, patients: Patients) -> None:
        self.model, self._corpus, self._grouping = model, corpus, patients.grouping
        self._loss = model.teach(patients)
        self._sample = np.empty(0, dtype=np.int64)
        self._blocks: list[_Block] = []

    def __call__(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        if not np.array_equal(patients, self._sample):
            self._blocks, self._sample = self._prepare(patients), patients
        model, clipper = self.model, Clipper(bound, rule)
        weights, biases = model.read_linear()
        of_weights, of_biases = np.zeros_like(weights), np.zeros_like(biases)
        along = np.zeros((len(model.features.common), weights.shape[1]))
        for block in self._blocks:
            with torch.enable_grad():
                outputs = model.combine(block.rows, weights, biases).requires_grad_()
                (slopes,) = torch.autograd.grad(self._loss(outputs, block.records).sum(), outputs)
            scored, biased = slopes.numpy()[:, model.scored], slopes.numpy() * model.bias_scales
            squares = np.square(scored).sum(axis=1) * block.squares + np.square(biased).sum(axis=1)
            norms = np.bincount(block.owners, block.shares * np.sqrt(squares))
            factors = clipper.factors(torch.from_numpy(norms)).numpy()[block.owners] * block.shares
            scored *= factors[:, None]
            of_weights += block.rows.sparse.T @ scored
            along += block.rows.along.T @ scored
            of_biases += factors @ biased
        of_weights -= model.features.common.T @ along
        return clipper.finish(np.concatenate([of_weights.ravel(), of_biases]))

    def _prepare(self, patients: Indices) -> list[_Block]:
        grouping, blocks = self._grouping, []
        room = max(1, min(_RECORDS_AT_ONCE, _OUTPUTS_AT_ONCE // len(self.model.start)))
        turns = np.cumsum(grouping.sizes[patients].clip(max=MOST_RECORDS)) // room
        for some in np.split(patients, np.flatnonzero(np.diff(turns)) + 1) if len(patients) else ():
            records, sizes = grouping.records_of(some), grouping.sizes[some]
            records = records[records - grouping.starts[grouping.owners[records]] < MOST_RECORDS]
            owners = np.repeat(np.arange(len(some)), sizes := sizes.clip(max=MOST_RECORDS))
            rows = self.model.features.encode(self._corpus, records)
            blocks.append(
                _Block(records, owners, 1 / sizes[owners], rows, rows.measure() + _ROUNDING)
            )
        return blocks

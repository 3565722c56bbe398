"""The vector in which one patient says how the model did on them, and how to read the noised sum.

For each field it holds a histogram of the coder's chance, once for records that it got right and
once for those it got wrong. For each task it then holds each code's hits and misses. A patient
weighs at most one in each field, and their whole vector is shorter than one.

A threshold needs the sum of all bins above it, in which independent noise would pile up. So each
record is smeared over its own bin and the later ones, by the square root of the matrix that takes
running sums. Undoing that leaves noise that mostly cancels in a running sum.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import toeplitz
from scipy.sparse import block_diag, csr_array, diags_array
from scipy.special import binom, expit

from ..models.blueprint import Blueprint, Noised
from ..models.quality import name_fields
from ..records.patients import Indices
from ..study.schema import Study
from .choices import Choices
from .intervals import Numbers, Proportion

_MARKS = 3 * np.sinh(np.linspace(2.2, -1.2, 2 * 40 + 1))  # log odds, from 13 down to -4.5
EDGES, CENTRES = expit(_MARKS[2:-1:2]), _MARKS[1::2]
"""Each bin's least chance but the last's, and the log odds in its middle. The surest is first."""
BINS = len(CENTRES)

_SMEAR = toeplitz(np.abs(binom(-0.5, np.arange(BINS))), np.zeros(BINS))
_SMEAR /= np.linalg.norm(_SMEAR, axis=0)
_UNSMEAR = np.linalg.inv(_SMEAR)

_LENGTH = 0.999  # so that clipping, which would bias the counts, has nothing to do
_FOR_CODES = 0.15  # of its square


@dataclass(frozen=True)
class Histogram:
    """One field's patients, by bin."""

    right: Numbers
    wrong: Numbers
    deviation: float
    """Of the noise, before it was unsmeared."""

    def covariance(self, weights: NDArray) -> Numbers:
        """Return that of the noise in `weights @ right`. `wrong` has the like, independently."""
        spread = self.deviation * weights @ _UNSMEAR
        return spread @ spread.T

    def accuracy(self, bins: int = BINS) -> Proportion:
        """Within the first `bins`."""
        variance = float(self.covariance(within := np.arange(BINS) < bins))
        return Proportion(float(within @ self.right), float(within @ self.wrong), *[variance] * 2)

    def coverage(self, bins: int) -> Proportion:
        within, both = np.arange(BINS) < bins, self.right + self.wrong
        (inside, across), (_, outside) = 2 * self.covariance(np.array([within, ~within]))
        return Proportion(float(within @ both), float(~within @ both), inside, outside, across)


@dataclass(frozen=True)
class CodeCounts:
    """Of one task's kept codes."""

    hits: Numbers
    misses: Numbers
    deviations: tuple[float, float]


class Layout:
    """Where everything lies in the vector. It is public."""

    def __init__(self, study: Study, blueprint: Blueprint) -> None:
        self._kept, self._fields = blueprint.locate_codes(study), len(name_fields(study))
        self._lists = [len(task.code_list.codes) for task in study.tasks.values()]
        self._codes, self._cap = sum(map(len, self._kept)), blueprint.weighing.cap
        self._bin_scale = _LENGTH * math.sqrt((1 - _FOR_CODES) / self._fields)
        hit_scale = _LENGTH * math.sqrt(_FOR_CODES / len(self._kept))
        self._code_scales = hit_scale, hit_scale / math.sqrt(2)  # a mistake misses two codes
        self.size = 2 * (self._fields * BINS + self._codes)

    def count(self, choices: Choices, labels: Indices, owners: Indices) -> csr_array:
        """Return [patients, size] plain counts. `owners` gives each record's row."""
        counted, right = choices.judge(labels)
        bins = np.searchsorted(-EDGES, -choices.chances)
        start, entries = 2 * self._fields * BINS, []
        for field in range(self._fields):
            records = np.flatnonzero(counted[:, field])
            rows, wrong = owners[records], ~right[records, field]
            weights = 1 / np.maximum(np.bincount(rows)[rows], self._cap)
            entries.append((weights, rows, (2 * field + wrong) * BINS + bins[records, field]))
            if field < len(self._kept):
                # Codes below zero wrap round to the spare places, and are not counted.
                places = np.full(self._lists[field] + 3, -1)
                places[self._kept[field]] = np.arange(len(self._kept[field]))
                truths, guesses = (
                    places[labels[records, field]],
                    places[choices.codes[records, field]],
                )
                for own, keep in (truths, truths >= 0), (guesses, wrong & (guesses >= 0)):
                    columns = start + wrong * self._codes + own
                    entries.append((weights[keep], rows[keep], columns[keep]))
                start += len(self._kept[field])
        weights, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        return csr_array((weights, (rows, columns)), (owners.max(initial=-1) + 1, self.size))

    @cached_property
    def encoding(self) -> csr_array:
        """Counts times this are the vectors."""
        smears = [csr_array(_SMEAR.T * self._bin_scale)] * (2 * self._fields)
        scales = diags_array(np.repeat(self._code_scales, self._codes))
        return csr_array(block_diag([*smears, scales]))

    def decode(self, total: Noised) -> tuple[list[Histogram], list[CodeCounts]]:
        """Return each field's histogram and each task's counts."""
        bins, codes = np.split(total.values, [2 * self._fields * BINS])
        bins = bins.reshape(self._fields, 2, BINS) @ _UNSMEAR.T / self._bin_scale
        codes = codes.reshape(2, -1) / np.array(self._code_scales)[:, None]
        of_hits, of_misses = (total.deviation / scale for scale in self._code_scales)
        by_task = np.split(codes, np.cumsum([len(kept) for kept in self._kept])[:-1], axis=1)
        return (
            [Histogram(right, wrong, total.deviation / self._bin_scale) for right, wrong in bins],
            [CodeCounts(hits, misses, (of_hits, of_misses)) for hits, misses in by_task],
        )

"""The fixed encoders: a table's columns, and bags of words and of events, side by side.

They have no weights, and follow from the blueprint alone. Each row is worked out by itself, so it
is the same to the last bit whoever else is there. Saved models depend on every detail here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.sparse import csr_array, hstack

from ..records.cells import Numbers
from ..records.patients import Indices
from ..study.coders import Linear
from ..study.data import Data
from ..study.names import column_key
from ..study.schema import Study
from .bags import describe_bag, normalise_bag, stress_words
from .blueprint import Blueprint
from .corpus import Corpus

_FLAG_SCALE, _MEASURE_SCALE, _MEASURE_VARIANCE = 1.4, 6.0, 0.04
_MISSING_SCALE = 0.5
_BESIDE_WORDS = 0.3  # a few columns would otherwise limit the step size of thousands of words


@dataclass(frozen=True)
class Rows:
    """Records whose features are `sparse - along @ common`, with `common` of the `Features`."""

    sparse: csr_array
    along: Numbers

    def measure(self) -> Numbers:
        """Return the squared lengths. `along` is what each row has of the unit rows of `common`."""
        return self.sparse.power(2).sum(axis=1) - np.square(self.along).sum(axis=1)


def place_columns(inputs: pl.DataFrame, data: Data) -> csr_array:
    """Return each number's place between its bounds, from -0.5 to 0.5, and then a one for a level.

    What is missing is zero.
    """
    count, blocks = len(inputs), []
    if data.numeric:
        least, most = np.array(list(data.numeric.values())).T
        values = np.column_stack([inputs[column_key(name)].to_numpy() for name in data.numeric])
        blocks.append(
            csr_array(np.nan_to_num((values.clip(least, most) - least) / (most - least) - 0.5))
        )
    for name, levels in data.levels.items():
        positions = inputs[column_key(name)].fill_null(-1).to_numpy()
        known = np.flatnonzero(positions >= 0)
        marks = np.ones(len(known)), (known, positions[known])
        blocks.append(csr_array(marks, (count, len(levels.codes))))
    return csr_array(hstack(blocks, format="csr"))


class Table:
    """Columns less their noised means. A missing value counts as the mean, and sets a flag."""

    def __init__(self, data: Data, means: tuple[float, ...], length: float) -> None:
        sizes = [1] * len(data.numeric) + [len(levels.codes) for levels in data.levels.values()]
        if len(means) != sum(sizes):
            raise ValueError("The means are not those of the study's columns")
        self._data, self._means = data, np.array(means)
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        """The column of each feature but the flags, which come last."""
        is_number = self.owners < len(data.numeric)
        shares = (self._means + 0.5 * is_number).clip(0.05, 0.95)
        # Bounds one apart are taken to be a flag's. Other numbers seldom come near theirs.
        is_measure = np.zeros(len(shares), bool)
        is_measure[is_number] = [most - least != 1 for least, most in data.numeric.values()]
        scales = np.where(is_measure, _MEASURE_SCALE, np.where(is_number, _FLAG_SCALE, 1))
        spread = scales**2 * np.where(is_measure, _MEASURE_VARIANCE, shares * (1 - shares))
        self._unit = length / math.sqrt(spread.sum())
        self.scales, self.size = scales * self._unit, sum(sizes) + len(sizes)

    def encode(self, corpus: Corpus, records: Indices) -> csr_array:
        inputs, data = corpus.inputs[records], self._data
        missing = np.column_stack([inputs[column_key(n)].is_null().to_numpy() for n in data.table])
        centred = (place_columns(inputs, data).toarray() - self._means) * self.scales
        flags = missing * (_MISSING_SCALE * self._unit)
        return csr_array(np.hstack([np.where(missing[:, self.owners], 0, centred), flags]))


@dataclass(frozen=True)
class _Bag:
    stress: Callable[[Corpus, Indices], csr_array]
    buckets: Indices
    rarity: Numbers
    common: Numbers

    def encode(self, corpus: Corpus, records: Indices) -> tuple[csr_array, Numbers]:
        return normalise_bag(
            self.stress(corpus, records)[:, self.buckets], self.rarity, self.common
        )


def _stress_events(corpus: Corpus, records: Indices) -> csr_array:
    events = corpus.event_bags.mentions[records].astype(np.float64)
    events.data = 1 + np.log(events.data)
    return events


class Features:
    def __init__(self, study: Study, blueprint: Blueprint) -> None:
        data = study.data
        self.has_words = bool(data.text) and isinstance(study.model, Linear)
        length = _BESIDE_WORDS if self.has_words else 1
        self.table = Table(data, blueprint.means, length) if data.table else None
        self._bags = (
            [_make_bag(blueprint.counted, stress_words, blueprint.words)] if self.has_words else []
        )
        if data.events:
            self._bags.append(_make_bag(blueprint.events, _stress_events, blueprint.events))
        ends = np.cumsum(
            [self.table.size if self.table else 0, *(len(b.buckets) for b in self._bags)]
        )
        self.size, self.common = int(ends[-1]), np.zeros((len(self._bags), ends[-1]))
        for number, own in enumerate(self._bags):
            self.common[number, ends[number] : ends[number + 1]] = own.common

    def encode(self, corpus: Corpus, records: Indices) -> Rows:
        table = self.table.encode(corpus, records) if self.table else csr_array((len(records), 0))
        bags = [bag.encode(corpus, records) for bag in self._bags]
        along = np.column_stack([np.empty((len(records), 0)), *(along for _, along in bags)])
        return Rows(csr_array(hstack([table, *(rows for rows, _ in bags)], format="csr")), along)

    def multiply(self, rows: Rows, weights: Numbers) -> Numbers:
        """No dense product sees the records, since its rounding would depend on their places."""
        products = rows.sparse @ weights
        for along, shift in zip(rows.along.T, self.common @ weights, strict=True):
            products -= np.multiply.outer(along, shift)
        return products

    def form(self, rows: Rows, row: int) -> Numbers:
        """Return one row's features."""
        features, own = -(rows.along[row] @ self.common), slice(*rows.sparse.indptr[row : row + 2])
        features[rows.sparse.indices[own]] += rows.sparse.data[own]
        return features


def _make_bag(
    counted: dict[int, float],
    stress: Callable[[Corpus, Indices], csr_array],
    shares: dict[int, float],
) -> _Bag:
    return _Bag(stress, np.array(list(shares), dtype=np.int64), *describe_bag(shares, counted))

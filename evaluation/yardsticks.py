"""For each kind of task that has no one code: what is predicted, and how that is judged.

A yardstick judges in two ways. `measure` is exact, and stays at a registry. `describe` gives each
record a vector no longer than one, and `read` makes figures of their noised sum. What `describe`
bins is the same to the last bit whoever else is there.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array, hstack, vstack
from scipy.special import logit
from torch import Tensor

from ..models.blueprint import Blueprint, Noised
from ..models.heads import LabelsHead, SurvivalHead, mark_codes
from ..records.patients import UNREADABLE, Indices, flatten_lists, make_lists
from ..study.kinds import FEW_CODES
from .concordance import concord, estimate_binned, estimate_concordance
from .intervals import Numbers, Proportion, estimate_macro_f1, estimate_normal

_RISK_EDGES = np.array([-1.4, -0.7, -0.3, 0, 0.3, 0.7, 1.4])  # logs, about the average patient's
_BINS = len(_RISK_EDGES) + 1
_MOST_INTERVALS = 5


@dataclass(frozen=True)
class Findings:
    """What a model says of some records, in one task."""

    numbers: Numbers
    codes: csr_array
    """[records, codes]: the chance of each that is given."""

    @classmethod
    def of(cls, numbers: Numbers) -> Self:
        return cls(numbers, csr_array((len(numbers), 0)))

    @classmethod
    def join(cls, pieces: list[Self]) -> Self:
        codes = csr_array(vstack([own.codes for own in pieces], format="csr"))
        return cls(np.concatenate([own.numbers for own in pieces]), codes)

    def __getitem__(self, records: Indices) -> Findings:
        return Findings(self.numbers[records], self.codes[records])


@dataclass(frozen=True)
class Truths:
    """Of the same records."""

    labels: Indices
    targets: pl.Series
    owners: Indices


def name_times(task: str, ends: tuple[float, ...]) -> list[str]:
    return [f"{task}_at_{end:.15g}" for end in ends]


def _mark(cells: Indices, size: int) -> csr_array:
    """`cells` is [records, marks]."""
    starts = np.arange(len(cells) + 1) * cells.shape[1]
    return csr_array((np.ones(cells.size), cells.ravel(), starts), (len(cells), size))


class Survival:
    def __init__(self, head: SurvivalHead) -> None:
        self._head, self._intervals = head, len(head.task.intervals) - 1
        self._merged = min(self._intervals, _MOST_INTERVALS)
        self.size = _BINS * (2 * self._merged + 1)

    def conclude(self, outputs: Tensor) -> Findings:
        return Findings.of(np.column_stack([outputs[:, 0], self._head.survive(outputs)]))

    def publish(self, found: Findings) -> list[pl.Series]:
        name, (risks, *curve) = self._head.name, found.numbers.T
        times = name_times(name, self._head.task.intervals[1:])
        own = zip([name, *times], [np.exp(risks.clip(max=50)), *curve], strict=True)
        return [pl.Series(title, values).round_sig_figs(5) for title, values in own]

    def measure(self, found: Findings, truths: Truths) -> dict[str, Any]:
        """Follow-up ends with the grid, as it does in training."""
        times = truths.targets.to_numpy().clip(max=self._head.task.intervals[-1])
        own = concord(found.numbers[:, 0], times, truths.labels % 2 == 1)
        return {"c_index": estimate_concordance([own], truths.owners)}

    def describe(self, found: Findings, truths: Truths) -> csr_array:
        intervals, events = np.divmod(truths.labels, 2)
        exits = 2 * (intervals * self._merged // self._intervals) + events
        bins = np.searchsorted(_RISK_EDGES, found.numbers[:, 0])
        return _mark((bins * (2 * self._merged + 1) + exits)[:, None], self.size)

    def read(self, total: Noised) -> dict[str, Any]:
        histogram = Noised(total.values.reshape(1, _BINS, -1), total.deviation)
        return {"c_index": estimate_binned(histogram)}


class Labels:
    """An ancestor of a code counts as a code. One that is not in the list counts as missed."""

    def __init__(self, head: LabelsHead, blueprint: Blueprint) -> None:
        self._head, self._codes = head, head.task.code_list.codes
        self._ranked = len(head.kept) if len(self._codes) <= FEW_CODES else 0
        shares = np.array(list(blueprint.codes[head.number].values())) / blueprint.patients
        self._usual = logit(shares.clip(1e-4, 0.99))[: self._ranked]
        self._cap = 2 * max(1, float(shares.clip(max=1).sum()))
        self._for_f1 = math.sqrt(0.25 if self._ranked else 1)
        self._for_bins = math.sqrt(0.75 / max(1, self._ranked))
        self.size = 2 + 2 * _BINS * self._ranked

    def conclude(self, outputs: Tensor) -> Findings:
        logs = self._head.log_chances(outputs.numpy())
        records, places = np.nonzero(logs >= math.log(self._head.task.threshold))
        given = np.exp(logs[records, places]), (records, self._head.kept[places])
        return Findings(logs[:, : self._ranked], csr_array(given, (len(logs), len(self._codes))))

    def publish(self, found: Findings) -> list[pl.Series]:
        name, given = self._head.name, found.codes.sorted_indices()
        owners = np.repeat(np.arange(len(found.numbers)), np.diff(given.indptr))
        entries = make_lists(np.arange(len(owners)), owners, len(found.numbers))

        def join(texts: pl.Series) -> pl.Series:
            pick = pl.lit(texts).gather(pl.element())
            return entries.list.eval(pick).cast(pl.List(pl.String)).list.join(";")

        codes = join(pl.Series(self._codes).gather(given.indices)).replace("", "none")
        sure = join(pl.Series(given.data.round(4)).cast(pl.String)).replace("", None)
        chances = zip(self._head.kept, np.exp(found.numbers.T).round(6), strict=False)
        return [
            codes.alias(name),
            sure.alias(f"{name}_confidence"),
            *(pl.Series(f"{name}_chance_{self._codes[code]}", own) for code, own in chances),
        ]

    def _compare(
        self, found: Findings, truths: Truths
    ) -> tuple[csr_array, csr_array, csr_array, Numbers]:
        """Return the true codes, those found, those mistaken either way, and the unlisted ones."""
        codes, starts = flatten_lists(truths.targets)
        true, given = mark_codes(self._head.task, codes, starts), found.codes.astype(bool)
        unlisted = np.diff(np.append(0, np.cumsum(codes == UNREADABLE))[starts])
        return true, csr_array(true.multiply(given)), csr_array(true != given), unlisted

    def measure(self, found: Findings, truths: Truths) -> dict[str, Any]:
        true, hits, misses, unlisted = self._compare(found, truths)
        right = np.bincount(truths.owners, 2 * hits.sum(axis=1))
        due = right + np.bincount(truths.owners, misses.sum(axis=1) + unlisted)
        f1, occurs = right.sum() / max(1, due.sum()), true.sum(axis=0) > 0
        error = float(np.linalg.norm(right - f1 * due)) / max(1, due.sum())
        ranked = true[:, self._head.kept[: self._ranked]].toarray()
        areas = [
            concord(risks, np.zeros(len(own)), own)
            for risks, own in zip(found.numbers.T, ranked.T, strict=True)
        ]
        return {
            "micro_f1": estimate_normal(f1, error) if due.any() else None,
            "macro_f1": estimate_macro_f1(hits.sum(axis=0)[occurs], misses.sum(axis=0)[occurs]),
            "auroc": estimate_concordance(areas, truths.owners),
        }

    def describe(self, found: Findings, truths: Truths) -> csr_array:
        true, hits, misses, unlisted = self._compare(found, truths)
        tally = np.column_stack([2 * hits.sum(axis=1), misses.sum(axis=1) + unlisted])
        tally = tally / np.maximum(tally.sum(axis=1, keepdims=True), self._cap)
        edges = -np.logaddexp(0, -(self._usual[:, None] + _RISK_EDGES))
        bins = (found.numbers[..., None] > edges).sum(axis=2) + _BINS * np.arange(self._ranked)
        cells = 2 * bins + true[:, self._head.kept[: self._ranked]].toarray()
        parts = csr_array(tally * self._for_f1), _mark(cells, self.size - 2) * self._for_bins
        return csr_array(hstack(parts, format="csr"))

    def read(self, total: Noised) -> dict[str, Any]:
        """A record weighs at most one, so to take it for one trial only widens the interval."""
        hits, misses = total.values[:2] / self._for_f1
        variance = (total.deviation / self._for_f1) ** 2
        figures = {"micro_f1": Proportion(hits, misses, variance, variance).estimate()}
        if not self._ranked:
            return figures
        bins = total.values[2:].reshape(-1, _BINS, 2) / self._for_bins
        return figures | {"auroc": estimate_binned(Noised(bins, total.deviation / self._for_bins))}

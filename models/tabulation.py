"""What a study of counts produces: noised tables, and the curves that follow from them.

An interval here allows for the noise alone. It is for the value that the registries' exact counts
would give, and says nothing about a wider population.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch
from scipy.optimize import isotonic_regression
from scipy.special import ndtri
from torch import nn

from ..records.cells import Numbers
from ..records.patients import Indices
from ..study.schema import Study
from ..study.tasks import Task
from .blueprint import Blueprint
from .corpus import Corpus
from .scores import Scores

_WIDTH = float(ndtri(0.975))
_CLEAR = 5  # deviations by which those at risk must exceed zero, for a curve to go on


@dataclass(frozen=True)
class Estimates:
    """[groups, columns], with 95% intervals. NaN where the noise hides too much."""

    values: Numbers
    low: Numbers
    high: Numbers


class Tabulation(nn.Module):
    """Its weights are the noised counts, task after task."""

    def __init__(self, study: Study, blueprint: Blueprint) -> None:
        super().__init__()
        self._study, self.deviation = study, blueprint.deviation
        self.counts = nn.Parameter(torch.zeros(sum(study.tallies)))

    def score(self, corpus: Corpus, records: Indices, *, apart: bool = False) -> list[Scores]:
        """Those of the tasks that give one code, of which there is none."""
        return []

    def estimate(self, name: str) -> Estimates:
        """An incidence table has one column, and a curve one for the end of each interval."""
        study = self._study
        by_task = dict(zip(study.tasks, self.counts.detach().split(study.tallies), strict=True))
        counts = by_task[name].cpu().double().numpy()
        return estimate_table(study.tasks[name], counts, self.deviation)

    def tabulate(self, name: str) -> pl.DataFrame:
        """Return a row for each group, or for each group and time."""
        task, found = self._study.tasks[name], self.estimate(name)
        levels = [self._study.data.levels[column].codes for column in task.by]
        rows = list(itertools.product(*levels, *([task.intervals[1:]] if task.intervals else [])))
        own = ["time", "survival"] if task.intervals else ["patients"]
        names = [f"by {by}" if by in (*own, "low", "high") else by for by in task.by]
        figures = {own[-1]: found.values, "low": found.low, "high": found.high}
        digits = 4 if task.intervals else 1
        return pl.DataFrame(rows, [*names, *own[:-1]], orient="row").with_columns(
            pl.Series(n, values.ravel().round(digits), nan_to_null=True)
            for n, values in figures.items()
        )


def estimate_table(task: Task, counts: Numbers, deviation: float) -> Estimates:
    counts = counts.reshape(-1, task.exits)
    if task.intervals:
        return _estimate_curves(counts, deviation)
    margin = _WIDTH * deviation
    return Estimates(*((counts + shift).clip(min=0) for shift in (0, -margin, margin)))


def count_at_risk(exits: Numbers) -> Numbers:
    """Return [..., intervals]: those who leave by each one's event, or by any later exit."""
    return np.cumsum(exits[..., ::-1], axis=-1)[..., ::-1][..., 1::2]


def _estimate_curves(exits: Numbers, deviation: float) -> Estimates:
    """The product-limit estimate on the grid, with the delta method for its noise."""
    size, at_risk = exits.shape[1], count_at_risk(exits)
    of_risk, of_events = count_at_risk(np.eye(size)), np.eye(size)[:, 1::2]  # [exits, intervals]
    floor = np.maximum(_CLEAR * deviation * np.linalg.norm(of_risk, axis=0), 1e-3)
    is_clear = np.logical_and.accumulate(at_risk > floor, axis=1)
    at_risk = np.where(is_clear, at_risk, 1)
    hazards = np.where(is_clear, exits[:, 1::2] / at_risk, 0)
    curves, errors = np.cumprod(1 - hazards, axis=1), np.zeros_like(hazards)
    before, slopes = np.ones((len(exits), 1)), np.zeros_like(exits)
    for j in range(hazards.shape[1]):
        own = (of_events[:, j] - hazards[:, j, None] * of_risk[:, j]) / at_risk[:, j, None]
        slopes = slopes * (1 - hazards[:, j, None]) - before * own
        errors[:, j], before = deviation * np.linalg.norm(slopes, axis=1), curves[:, j, None]
    falling = np.array([isotonic_regression(curve, increasing=False).x for curve in curves])
    low = np.minimum(curves - _WIDTH * errors, falling)
    high = np.maximum(curves + _WIDTH * errors, falling)
    return Estimates(*(np.where(is_clear, own.clip(0, 1), np.nan) for own in (falling, low, high)))

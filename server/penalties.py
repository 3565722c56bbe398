"""Tunes the price of abstaining, until what a classifier does code is as accurate as wanted."""

from dataclasses import replace

import numpy as np

from ..models.blueprint import Noised
from ..privacy.plan import Plan
from ..study.schema import Study
from .descent import Descent

_GAIN, _LEAST, _MOST = 10, 0.8, 1.25
_CLEAR = 3  # deviations


def find_due(plan: Plan, round: int) -> int | None:
    """Return the number of the `retained` release that comes before this round, if one does."""
    if (release := plan.by_statistic.get("retained")) is None:
        return None
    number, rest = divmod(round, plan.training_rounds // (release.steps + 1))
    return number - 1 if not rest and 1 <= number <= release.steps else None


def adjust(descent: Descent, retained: Noised, study: Study) -> Descent:
    """Where next to nothing is retained, abstaining is too cheap."""
    right, wrong = retained.values.reshape(2, -1)
    targets = np.array([study.abstention.target(task) for task in study.tasks])
    enough = right + wrong > max(_CLEAR * retained.deviation, 1e-6)
    accuracy = np.where(enough, right / np.where(enough, right + wrong, 1), np.inf)
    weights = descent.weights.copy()
    weights[: len(targets)] *= (1 + _GAIN * (accuracy - targets)).clip(_LEAST, _MOST)
    return replace(descent, weights=weights)

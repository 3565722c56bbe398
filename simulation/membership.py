"""Tries to tell a model's training patients from others, by how well it fits their labels.

This is the loss attack of Yeom and others (2018). It is a weak attacker, so a high figure shows a
leak and a low one proves nothing.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from ..client.holdings import Holdings
from ..records.patients import Indices
from .outline import Figures
from .virtual import split_alike

FALSE_ALARMS = 0.05

_MOST_PATIENTS = 10_000  # of each kind

Losses = NDArray[np.float64]


def infer_membership(
    losses: Callable[[Holdings, Indices], Losses], registries: Iterable[Holdings], held_back: float
) -> Figures:
    """The others are the held-back patients. A hash picks them, so they differ in nothing else."""
    parts = [(own, split_alike(own.grouping, held_back)) for own in registries]
    groups = []
    for part in "training", "held_back":
        stride = max(1, math.ceil(sum(len(split[part]) for _, split in parts) / _MOST_PATIENTS))
        means = [_average(losses, own, split[part][::stride]) for own, split in parts]
        groups.append(np.concatenate(means))
    return separate(*groups)


def _average(
    losses: Callable[[Holdings, Indices], Losses], holdings: Holdings, patients: Indices
) -> Losses:
    """Return the mean loss of each patient who has a label."""
    if not len(patients):
        return np.empty(0)
    records = holdings.grouping.records_of(patients)
    found = losses(holdings, records)
    known = ~np.isnan(found)
    owners = holdings.grouping.owners[records][known]
    counts = np.bincount(owners)
    return np.bincount(owners, found[known])[counts > 0] / counts[counts > 0]


def separate(members: Losses, others: Losses) -> Figures:
    """Return how well a low loss picks out `members`."""
    names = "membership_auc", "membership_auc_error", "membership_tpr"
    if min(len(members), len(others)) < 2:
        return dict.fromkeys(names)
    # The share of the other group that each patient is told from (DeLong and others, 1988).
    of_members, of_others = np.split(rankdata(np.append(members, others)), [len(members)])
    below = 1 - (of_members - rankdata(members)) / len(others)
    above = (of_others - rankdata(others)) / len(members)
    error = math.sqrt(below.var(ddof=1) / len(members) + above.var(ddof=1) / len(others))
    threshold = np.sort(others)[int(FALSE_ALARMS * len(others))]
    figures = float(below.mean()), error, float((members < threshold).mean())
    return dict(zip(names, figures, strict=True))

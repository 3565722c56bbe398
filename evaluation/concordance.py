"""How often, of two patients, the one whose event comes first has the higher risk.

That is Harrell's C-index. With one time for all, it is the area under the ROC curve.
"""

import numpy as np
from numpy.typing import NDArray

from ..models.blueprint import Noised
from ..models.quality import Estimate
from ..records.patients import Indices
from .intervals import LEVEL, Numbers, bounded, estimate_normal

_DRAWS = 2000
_CLEAR = 2.0  # deviations by which the number of pairs must exceed zero


def concord(
    risks: Numbers, times: Numbers, events: NDArray[np.bool_]
) -> tuple[float, Numbers] | None:
    """Return the index and each record's influence on it, or None if no pair can be compared."""
    ranks = np.unique(risks, return_inverse=True)[1]
    # One who is censored on the day of another's event outlasted them.
    turns = 2 * np.unique(times, return_inverse=True)[1] + ~events
    if not events.any():
        return None
    credits, pairs = _compare(ranks, turns, ranks[events], turns[events])
    if not (total := pairs.sum()):
        return None
    value, top, last = credits.sum() / total, ranks.max(), turns.max()
    as_later, of = _compare(top - ranks[events], last - turns[events], top - ranks, last - turns)
    influences = as_later - value * of
    influences[events] += credits - value * pairs
    return float(value), influences / total


def estimate_concordance(
    found: list[tuple[float, Numbers] | None], owners: Indices
) -> Estimate | None:
    """Return the mean of those that are defined. A patient's records are not independent."""
    if not (defined := [own for own in found if own is not None]):
        return None
    influences = np.bincount(owners, np.mean([own for _, own in defined], axis=0))
    return estimate_normal(
        float(np.mean([v for v, _ in defined])), float(np.linalg.norm(influences))
    )


def _compare(
    ranks: Indices, turns: Indices, own_ranks: Indices, own_turns: Indices
) -> tuple[Numbers, Indices]:
    """For each `own`, count the later records that rank lower, ties as half, and all later ones."""
    span = max(turns.max(), own_turns.max()) + 2

    def count_later(groups: Indices, own_groups: Indices) -> Indices:
        keys, firsts = np.sort(groups * span + turns), own_groups * span
        return np.searchsorted(keys, firsts + span) - np.searchsorted(keys, firsts + own_turns + 1)

    credits = count_later(ranks, own_ranks) / 2
    for bit in range(int(own_ranks.max()).bit_length()):  # where a lower rank first differs
        credits += count_later(ranks >> bit, (own_ranks >> bit) ^ 1) * ((own_ranks >> bit) & 1)
    return credits, count_later(ranks * 0, own_ranks * 0)


def estimate_binned(histograms: Noised) -> Estimate | None:
    """The values are [histograms, rising bins of risk, exits]. Return the mean of those that show.

    Exits alternate between no event and an event, in time order. Within one interval, half of those
    who are censored are taken to outlast an event. The interval comes from drawing both the noise
    and the sample again.
    """
    values, deviation, rng = histograms.values, histograms.deviation, np.random.default_rng(0)
    bins, exits = (np.arange(size) for size in values.shape[1:])
    is_event, step = exits[:, None] % 2 == 1, exits[None, :] - exits[:, None]
    outlasts = is_event * np.where(step > 0, 1, np.where(step == -1, 0.5, 0))
    higher = (np.sign(bins[:, None] - bins[None, :]) + 1) / 2
    luck = np.sqrt(deviation**2 + values.clip(min=0) + 1 / values[0].size)
    drawn = np.concatenate([[values], values + luck * rng.normal(size=(_DRAWS, *values.shape))])
    crossed = drawn @ outlasts @ drawn.swapaxes(-1, -2)
    credits, pairs = (crossed * higher).sum(axis=(2, 3)), crossed.sum(axis=(2, 3))
    if not (shows := pairs[0] > _CLEAR * pairs.std(axis=0)).any():
        return None
    ratios = (credits[:, shows] / pairs[:, shows].clip(min=1e-9)).mean(axis=1)
    low, high = np.quantile(ratios[1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return bounded(ratios[0], low, high)

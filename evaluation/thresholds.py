"""Chooses the threshold with the most coverage that the evidence shows to meet a target."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from .histograms import BINS, Histogram
from .intervals import Numbers, Proportion

_STEP = 0.02  # of the patients: the least by which one candidate covers more than the last
_DRAWS = 4000


def count_trusted_bins(
    histogram: Histogram, *, target: float, confidence: float, allows: Callable[[int], bool] = bool
) -> int:
    """Return how many of the surest bins may be coded automatically, of those that it `allows`.

    Of many thresholds that all miss the target, one would pass by luck. So each must beat the luck
    of the best of those that have not yet passed (Romano and Wolf's step-down test, 2005).
    """
    candidates = _list_candidates(histogram, target, confidence)
    if not candidates:
        return 0
    doubts = np.array([histogram.accuracy(bins).doubt(target) for bins in candidates])
    luck = _draw_luck(histogram, candidates, target)
    passed = np.zeros(len(candidates), dtype=bool)
    while not passed.all():
        level = ndtr(np.quantile(luck[:, ~passed].min(axis=1), 1 - confidence))
        if not (new := ~passed & (doubts <= level)).any():
            break
        passed |= new
    return max(filter(allows, np.compress(passed, candidates).tolist()), default=0)


def is_safe_screen(
    histogram: Histogram, bins: int, found: Proportion, *, target: float, confidence: float
) -> bool:
    """Return whether a screen's mistakes are few beside the positives, and beside the negatives.

    It could be accurate and yet drop most of a rare kind, or be wrong in most of what it drops.
    `found` has the positives that it gets right. The rest of what is right is negative.
    """
    own = histogram.accuracy(bins)
    rest = own.hits - found.hits, own.hit_variance + found.hit_variance
    return all(
        replace(own, hits=hits, hit_variance=variance).doubt(target) <= 1 - confidence
        for hits, variance in ((found.hits, found.hit_variance), rest)
    )


def _list_candidates(histogram: Histogram, target: float, confidence: float) -> list[int]:
    """They follow from how many patients each would cover, and not from who is right."""
    candidates, covered = [], np.cumsum(histogram.right + histogram.wrong)
    for bins in range(BINS - 1, 0, -1):
        apart = (
            not candidates or covered[candidates[-1] - 1] - covered[bins - 1] > _STEP * covered[-1]
        )
        if apart and histogram.accuracy(bins).flawless().doubt(target) <= (1 - confidence) / 4:
            candidates.append(bins)
    return candidates


def _draw_luck(histogram: Histogram, candidates: list[int], target: float) -> Numbers:
    """Return [draws, candidates] standard scores of thresholds that are all just at the target."""
    within = np.arange(BINS) < np.array(candidates)[:, None]
    covered = within @ (histogram.right + histogram.wrong)
    covariance = target * (1 - target) * np.minimum.outer(covered, covered)
    covariance += (target**2 + (1 - target) ** 2) * histogram.covariance(within)
    scales = np.sqrt(covariance.diagonal())
    return np.random.default_rng(0).multivariate_normal(
        np.zeros(len(scales)), covariance / np.outer(scales, scales), _DRAWS
    )

"""Intervals that allow for both the luck of the sample and the noise of a release."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import betainc, betaincinv, ndtri, softmax

from ..models.quality import Estimate

LEVEL = 0.95

_DRAWS = np.linspace(-4.5, 4.5, 181)  # of the noise, in deviations
_WEIGHTS = softmax(-(_DRAWS**2) / 2)
_WIDTH = float(ndtri((1 + LEVEL) / 2))

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Proportion:
    """Independent trials, perhaps counted with Gaussian noise. With none, Clopper and Pearson's."""

    hits: float
    misses: float
    hit_variance: float = 0.0
    miss_variance: float = 0.0
    covariance: float = 0.0

    @property
    def trials(self) -> float:
        return self.hits + self.misses

    def flawless(self) -> Proportion:
        """Return as many trials, with no miss."""
        return replace(self, hits=self.trials, misses=0)

    def doubt(self, share: float) -> float:
        """Return the chance of so few misses, if only `share` of all trials were hits."""
        rest, trials = 1 - share, self.trials
        if trials <= 0:
            return 1.0
        variance = share**2 * self.miss_variance + rest**2 * self.hit_variance
        deviation = math.sqrt(max(0, variance - 2 * share * rest * self.covariance))
        misses = (self.misses + deviation * _DRAWS).clip(-1 + 1e-9, trials - 1e-9)
        return float(_WEIGHTS @ betainc(trials - misses, misses + 1, share))

    def least(self, confidence: float) -> float:
        """Return the one-sided lower bound."""
        if not (self.hit_variance or self.miss_variance):
            exact = betaincinv(self.hits, self.misses + 1, 1 - confidence)
            return float(exact) if self.hits > 0 else 0.0

        def excess(share: float) -> float:
            return self.doubt(share) - (1 - confidence)

        if excess(low := 1e-9) >= 0 or excess(high := 1 - 1e-9) <= 0:
            return float(excess(low) < 0)
        return float(brentq(excess, low, high, xtol=1e-5))  # pyright: ignore[reportArgumentType]

    def estimate(self, level: float = LEVEL) -> Estimate | None:
        if self.trials <= _WIDTH * math.sqrt(self.hit_variance + self.miss_variance):
            return None
        opposite = Proportion(
            self.misses, self.hits, self.miss_variance, self.hit_variance, self.covariance
        )
        side = (1 + level) / 2
        return bounded(self.hits / self.trials, self.least(side), 1 - opposite.least(side))


def estimate_macro_f1(
    hits: Numbers,
    misses: Numbers,
    *,
    noise: tuple[float, float] = (0, 0),
    least: Numbers | float = 1,
    clustering: float = 1,
) -> Estimate | None:
    """Each code has its hits, and its misses of both kinds. `noise` is the deviation of each.

    `least` is about how often a code occurs, which keeps noise from taking a divisor to zero.
    """
    if not len(hits):
        return None
    divisors = np.maximum(2 * hits + misses, least)
    value = float(np.mean(2 * hits / divisors))
    # The delta method. One mistake is a miss for two codes, which at most doubles its variance.
    f1 = ((2 * hits + 1) / (divisors + 1.5)).clip(0, 1)
    of_hits = (2 - 2 * f1) ** 2 * ((hits.clip(min=0) + 0.5) * clustering + noise[0] ** 2)
    of_misses = f1**2 * (2 * (misses.clip(min=0) + 0.5) * clustering + noise[1] ** 2)
    error = math.sqrt(((of_hits + of_misses) / (divisors + 1.5) ** 2).sum()) / len(hits)
    return estimate_normal(value, error)


def estimate_calibration_error(gaps: Numbers, variances: Numbers, total: float) -> Estimate:
    """Each group of records has its gap between the number right and the sum of its confidences.

    The error is off by at most the sum of the gaps' own errors, so the interval holds even if the
    confidences were fitted to these very records.
    """
    errors = np.random.default_rng(0).normal(size=(2000, len(gaps))) * np.sqrt(variances)
    margin, gap = np.quantile(np.abs(errors).sum(axis=1), LEVEL), np.abs(gaps).sum()
    return bounded(gap / total, (gap - margin) / total, (gap + margin) / total)


def estimate_normal(value: float, error: float) -> Estimate:
    return bounded(value, value - _WIDTH * error, value + _WIDTH * error)


def bounded(value: float, low: float, high: float) -> Estimate:
    value, low, high = np.clip([value, min(low, value), max(high, value)], 0, 1).round(6).tolist()
    return Estimate(value=value, low=low, high=high)

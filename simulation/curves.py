"""Fits accuracy as a function of the number of patients and of the noise for each patient.

Without noise, errors fall as a power of the number of patients. Noise takes accuracy from there
down toward a floor, along a logistic curve in its logarithm.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import least_squares
from scipy.special import expit

Numbers = NDArray[np.float64]

_POWER = 0.5
_POWERS = 0.1, 1.0  # A pilot is too small to tell the power, so the range allows for any of these.
_DRAWS = 60
_SCATTERS = 20  # for each draw
_TAIL = 0.05


def _predict(
    shape: Numbers, power: float, size: Numbers | float, noise: Numbers | float
) -> Numbers:
    """`size` is relative to the pilot's largest, and `gain` is what its last doubling brought."""
    clean, gain, floor, middle, steepness = shape
    ceiling = np.minimum(1, clean + gain * (1 - np.power(size, -power)) / (2**power - 1))
    lost = expit(steepness * (np.log(np.maximum(noise, 1e-300)) - middle))
    return ceiling - lost * (ceiling - floor * clean)


@dataclass(frozen=True)
class Curve:
    largest: float
    noisiest: float
    best: Numbers
    draws: list[tuple[Numbers, float]]
    """Shapes and powers that fit the pilot with its residuals resampled."""
    scatter: Numbers
    """[scatters, draws]: how far a run, scored on a test set like the pilot's, lies off a curve."""

    @classmethod
    def fit(cls, patients: Numbers, noise: Numbers, accuracy: Numbers, *, tested: int) -> Self:
        size, logs = patients / patients.max(), np.log(noise[noise > 0])
        bounds = [0, 0, 0, logs.min() - 3, 0.3], [1, 0.3, 1, logs.max() + 3, 3]

        def solve(observed: Numbers, power: float, start: ArrayLike) -> Numbers:
            def misfit(shape: Numbers) -> Numbers:
                return _predict(shape, power, size, noise) - observed

            return least_squares(misfit, start, bounds=bounds, ftol=1e-4, max_nfev=60).x

        best = solve(accuracy, _POWER, [accuracy.max(), 0.02, 0.5, np.median(logs), 1])
        fitted, rng = _predict(best, _POWER, size, noise), np.random.default_rng(0)
        residuals = (accuracy - fitted) * np.sqrt(len(fitted) / max(1, len(fitted) - len(best)))
        draws = [
            (solve(fitted + rng.choice(residuals, len(fitted)), power, best), power)
            for power in np.linspace(*_POWERS, _DRAWS).tolist()
        ]
        sampling = np.sqrt(best[0] * (1 - best[0]) / max(tested, 1))
        shape = _SCATTERS, _DRAWS
        scatter = rng.choice(residuals, shape) + rng.normal(0, sampling, shape)
        return cls(float(patients.max()), float(noise.max()), best, draws, scatter)

    def covers(self, noise: Numbers) -> NDArray[np.bool_]:
        """Far beyond the pilot's noise, nothing says how low accuracy falls."""
        return noise <= 2 * self.noisiest

    def predict(self, patients: int, noise: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """Return the accuracy to expect at each noise, and the low and high ends of its range."""
        size = patients / self.largest
        expected = _predict(self.best, _POWER, size, noise)
        drawn = np.array([_predict(shape, power, size, noise) for shape, power in self.draws])
        low, high = np.quantile(drawn + self.scatter[..., None], [_TAIL, 1 - _TAIL], axis=(0, 1))
        # More patients surely thin the noise, but may teach the model nothing new.
        low = np.minimum(low, _predict(self.best, _POWER, min(size, 1), noise))
        low = np.where(self.covers(noise), low, 0)
        return expected.clip(0, 1), low.clip(0, 1), np.maximum(high, expected).clip(0, 1)

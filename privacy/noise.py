"""Adds Gaussian noise to a sum, then rounds it to a public grid of integers.

Rounding after the noise hides the low bits of floating-point arithmetic, and lets shares add up
exactly, modulo a power of two.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .plan import Plan, Release
from .randomness import Stream

Vector = NDArray[np.float64]
Share = NDArray[np.uint32 | np.uint64]

MAX_PATIENTS = 2**25
"""In one study, over all registries. Past this a sum may wrap, which costs accuracy only."""

_STEPS_A_DEVIATION = 64
_WIDEST_NOISE = 12  # deviations
# A sum that gets its noise later moves by up to a step in each coordinate when it is rounded. At
# this fraction of the bound, 2^30 coordinates move it by less than the margin left by clipping.
_EXACT_STEP = 2.0**-32

COORDINATES_AT_ONCE = 2**15
"""Pieces of this size stay in the CPU's cache."""


@dataclass(frozen=True)
class Lattice:
    """The public grid of one release."""

    step: float
    dtype: np.dtype[np.uint32] | np.dtype[np.uint64]

    @classmethod
    def of(cls, plan: Plan, release: Release, *, registries: int) -> Self:
        """Return the narrowest lattice that holds the sum of every registry's round."""
        deviation = plan.registry_deviation(release, registries=registries)
        reach = plan.steps_a_round(release) * (
            MAX_PATIENTS * min(1, 2 * release.sampling_rate + 1e-5) * release.bound
            + _WIDEST_NOISE * registries * deviation
        )
        step = deviation / _STEPS_A_DEVIATION or max(release.bound * _EXACT_STEP, reach / 2**62)
        return cls(step, np.dtype(np.uint32) if reach / step < 2**31 else np.dtype(np.uint64))

    def encode(self, values: Vector) -> Share:
        """Round to the grid and wrap. Clamping would bias a sum of shares that cancel."""
        return np.rint(values / self.step).astype(np.int64).astype(self.dtype)

    def decode(self, share: Share) -> Vector:
        return share.view(f"i{self.dtype.itemsize}") * self.step


def add_noise(total: Vector, *, deviation: float, lattice: Lattice, stream: Stream) -> Share:
    """Return `total` on the lattice, with independent noise in every coordinate."""
    share = np.empty(len(total), dtype=lattice.dtype)
    for start in range(0, len(total), COORDINATES_AT_ONCE):
        piece = total[start : start + COORDINATES_AT_ONCE]
        noised = piece + deviation * stream.normals(len(piece)) if deviation else piece
        share[start : start + len(piece)] = lattice.encode(noised)
    return share

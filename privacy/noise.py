"""Adds noise to a sum, then rounds it to a public grid of integers.

Rounding after the noise hides the low bits of floating-point arithmetic, and lets shares add up
exactly, modulo a power of two.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from .plan import Distribution, Plan, Release
from .randomness import Stream

Vector = NDArray[np.float64]
Share = NDArray[np.uint8 | np.uint32 | np.uint64]
"""Bytes if it is quantised."""

MAX_PATIENTS = 2**25
"""In one study, over all registries. Past this a sum may wrap, which costs accuracy only."""

_STEPS_A_DEVIATION = 64
_WIDEST_NOISE = 12  # deviations
# A sum that gets its noise later moves by up to a step in each coordinate when it is rounded. At
# this fraction of the bound, 2^30 coordinates move it by less than the margin left by clipping.
_EXACT_STEP = 2.0**-32

_BLOCK = 2**20  # masks depend on this, so it is part of the protocol
_PIECE = 2**15  # stays in the CPU's cache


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


def add_noise(
    total: Vector,
    *,
    deviation: float,
    lattice: Lattice,
    stream: Stream,
    distribution: Distribution = "gaussian",
) -> Share:
    """Return `total` on the lattice, with independent noise in every coordinate."""
    share = np.empty(len(total), dtype=lattice.dtype)

    def fill(block: slice, own: Stream) -> None:
        draw = own.laplaces if distribution == "laplace" else own.normals
        for piece in cut(block):
            values = total[piece]
            noised = values + deviation * draw(len(values)) if deviation else values
            share[piece] = lattice.encode(noised)

    in_blocks(len(total), stream, fill)
    return share


def in_blocks(size: int, stream: Stream, work: Callable[[slice, Stream], None]) -> None:
    """Work through a long vector on every core. Each block has its own key, drawn from `stream`."""
    blocks = [slice(start, min(start + _BLOCK, size)) for start in range(0, size, _BLOCK)]
    streams = [Stream(stream.take(32)) for _ in blocks]
    with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
        list((pool.map if min(threads, len(blocks)) > 1 else map)(work, blocks, streams))


def cut(block: slice) -> Iterator[slice]:
    for start in range(block.start, block.stop, _PIECE):
        yield slice(start, min(start + _PIECE, block.stop))

"""Batches of one shape, in which a record's place follows from its own patient alone.

How a matrix product rounds depends on a row's place and on the batch's shape, but not on what the
other rows hold.
"""

import zlib
from collections.abc import Iterable

import numpy as np

from ..records.patients import Indices

_SEATS = 128


def seat(names: Iterable[str], ranks: Indices) -> Indices:
    """Return [batches, seats] rows, or -1. `ranks` tell apart the rows of one name."""
    seats = (np.array([zlib.crc32(name.encode()) for name in names], int) + ranks) % _SEATS
    order = np.argsort(seats, kind="stable")
    turns = np.arange(len(seats)) - np.searchsorted(seats[order], seats[order])
    batches = np.full((turns.max(initial=-1) + 1, _SEATS), -1)
    batches[turns, seats[order]] = order
    return batches

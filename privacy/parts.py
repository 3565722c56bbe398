"""Splits patients between training and holding back."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..records.patients import Indices
from .plan import Part


def split(identifiers: Iterable[str], *, key: bytes, held_back: float) -> dict[Part, Indices]:
    """Return the patients of each part.

    A patient's part depends on their identifier and the registry's key alone, so adding a patient
    moves no other. Raising `held_back` keeps all who were held back before.
    """
    held = draw_lots(identifiers, key=key) < held_back * 2**32
    return {"training": np.flatnonzero(~held), "held_back": np.flatnonzero(held)}


def draw_lots(identifiers: Iterable[str], *, key: bytes) -> NDArray[np.uint32]:
    digests = b"".join(
        hashlib.blake2b(identifier.encode(), key=key, digest_size=4).digest()
        for identifier in identifiers
    )
    return np.frombuffer(digests, dtype="<u4")

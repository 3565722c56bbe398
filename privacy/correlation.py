"""Noise that later steps partly take back: banded matrix factorisation.

With C the lower triangular Toeplitz matrix of the bands, and z independent noise, step t gets row
t of C⁻¹z. That reveals no more than Cx + z. Patients take turns, in as many groups as there are
bands, so no row of Cx holds a patient twice, and each turn moves it by at most the bound. It is
then accounted as DP-SGD with one step a turn (Choquette-Choo and others, 2023, Theorem 4).
"""

import hmac
from collections import deque
from collections.abc import Iterable

import numpy as np

from ..records.patients import Indices
from .noise import Vector
from .parts import draw_lots
from .randomness import Stream


class Correlation:
    """One registry's, for one release. Its key must be secret, and last for the whole study."""

    def __init__(self, key: bytes, bands: Iterable[float], identifiers: Iterable[str]) -> None:
        self._key, self._bands = key, np.array(list(bands))
        self._bands /= np.linalg.norm(self._bands)
        self._groups = draw_lots(identifiers, key=self._derive("turns")) % len(self._bands)
        self._latest: deque[Vector] = deque(maxlen=len(self._bands) - 1)
        self._next = 0

    def _derive(self, use: object) -> bytes:
        return hmac.digest(self._key, str(use).encode(), "sha256")

    def whose_turn(self, step: int, patients: Indices) -> Indices:
        return patients[self._groups[patients] == step % len(self._bands)]

    def draw(self, step: int, size: int) -> Vector:
        """Return a step's noise, for a deviation of one. A restart makes all earlier ones again."""
        if step < self._next:
            self._latest.clear()
            self._next = 0
        while self._next <= step:
            noise = Stream(self._derive(self._next)).normals(size)
            for band, earlier in zip(self._bands[1:], self._latest, strict=False):
                noise -= band * earlier
            self._latest.appendleft(noise / self._bands[0])
            self._next += 1
        return self._latest[0]

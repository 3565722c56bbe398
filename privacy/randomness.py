"""The one source of privacy randomness: AES-256 in counter mode."""

import math
import secrets
from collections.abc import Callable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

Keys = Callable[[], bytes]
"""Gives a new 32-byte key at each call."""

# A 53-bit uniform leaves gaps in the normal's far tails, and a value in a gap would show which
# of two sums it came from. So the outermost 2^-16 of the draws are drawn again, 2^16 times finer.
_TAIL = 2.0**-16


def system_key() -> bytes:
    return secrets.token_bytes(32)


class Stream:
    """Random numbers from a key that is used for nothing else."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def take(self, size: int) -> bytes:
        return self._cipher.update(bytes(size))

    def words(self, count: int) -> NDArray[np.uint64]:
        """Return uniform 64-bit integers."""
        return np.frombuffer(self.take(8 * count), dtype="<u8")

    def coins(self, count: int, *, probability: float) -> NDArray[np.bool_]:
        """Return independent events. Rounding can only make them less likely."""
        if probability == 1:
            return np.ones(count, dtype=bool)
        return self.words(count) < np.uint64(math.floor(probability * 2**64))

    def normals(self, count: int) -> NDArray[np.float64]:
        """Return standard normals, through the inverse of their distribution function."""
        import torch  # slow to load, and those who only make keys have no use for it

        uniform = self._signed_uniforms(count)
        tails = np.flatnonzero(np.abs(uniform) > 1 - _TAIL)
        normals = torch.from_numpy(uniform).erfinv_().mul_(math.sqrt(2)).numpy()
        finer = torch.from_numpy(self._signed_uniforms(len(tails)))
        normals[tails] = torch.special.ndtri(finer.abs() * _TAIL / 2).copysign(finer).numpy()
        return normals

    def laplaces(self, count: int) -> NDArray[np.float64]:
        """Return Laplace noise of deviation one. Made of normals, it has no gaps of its own."""
        a, b, c, d = self.normals(4 * count).reshape(4, count)
        return (a * b - c * d) / math.sqrt(2)

    def _signed_uniforms(self, count: int) -> NDArray[np.float64]:
        """Return odd multiples of 2^-53 in (-1, 1): symmetric, exact, and never 0 or ±1."""
        odd = self.words(count).view("<i8") >> 10
        odd |= 1
        return np.multiply(odd, 2.0**-53, dtype=np.float64)

"""Shortens a share that already has all of its noise. That cannot weaken the guarantee."""

import numpy as np
from numpy.typing import NDArray

from .noise import Vector

_BLOCK = 256  # values that share a scale


def measure_quantised(size: int, bits: int) -> int:
    """Return how many bytes `size` values take."""
    return -(-size // _BLOCK) * (4 + _BLOCK * bits // 8)


def quantise(values: Vector, bits: int) -> NDArray[np.uint8]:
    """Return each block's scale, and then the values as whole multiples of it."""
    blocks = np.pad(values, (0, -len(values) % _BLOCK)).reshape(-1, _BLOCK)
    scales = (np.abs(blocks).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)).astype("<f4")
    multiples = np.rint(blocks / np.where(scales > 0, scales, 1)).astype(f"<i{bits // 8}")
    return np.frombuffer(scales.tobytes() + multiples.tobytes(), np.uint8)


def dequantise(packed: NDArray, size: int, bits: int) -> Vector:
    count = -(-size // _BLOCK)
    scales, multiples = packed[: 4 * count].view("<f4"), packed[4 * count :].view(f"<i{bits // 8}")
    with np.errstate(invalid="ignore"):  # a faulty registry's scales may be anything
        return (multiples.reshape(count, _BLOCK) * scales[:, None].astype(float)).ravel()[:size]

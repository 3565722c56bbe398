"""Bounding one patient's contribution: the interface behind the gate, and its one rule."""

from typing import Protocol

import torch
from torch import Tensor

from ..records.patients import Indices
from .noise import Vector

MARGIN = 1e-4
"""Contributions are clipped this fraction under the bound, which leaves room for rounding."""


class ClippedSum(Protocol):
    def __call__(self, patients: Indices, *, bound: float) -> Vector:
        """Return the sum of the patients' vectors, each scaled to an L2 norm of at most `bound`.

        A patient's vector depends on that patient and on public state alone. One that is not
        finite counts as zero. The length of the result does not depend on the patients.
        """
        ...


def clip_factors(norms: Tensor, *, bound: float) -> Tensor:
    """Return what to multiply each patient's vector by: zero where its norm is not finite."""
    factors = (bound * (1 - MARGIN) / norms).clamp(max=1)
    return torch.where(norms.isfinite(), factors, 0)


def zero_rows(rows: Tensor, keep: Tensor) -> Tensor:
    """Return `rows` with zeros except where `keep`. It selects, because zero times NaN is NaN."""
    return rows if keep.all() else torch.where(keep[:, None], rows, 0)

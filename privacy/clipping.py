"""Bounding one patient's contribution: the interface behind the gate, and its one rule."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..records.patients import Indices
from .noise import Vector
from .plan import CURVE_NORMS

MARGIN = 1e-4
"""Contributions are clipped this fraction under the bound, which leaves room for rounding."""

VOTE = 0.15
"""Of the bound: what a patient's vote on it weighs. That is 2% of the budget."""


@dataclass(frozen=True)
class Rule:
    """How a vector is brought within its bound."""

    curve: tuple[float, ...] | None = None
    votes: bool = False
    """Whether the sum gets a last coordinate, which says if the norms are under the bound."""
    order: int = 2
    """Of the norm. Only counts take 1."""


FIXED = Rule()


class ClippedSum(Protocol):
    def __call__(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        """Return the sum of the patients' vectors, each scaled to a norm of at most `bound`.

        A patient's vector depends on that patient and on public state alone. One that is not
        finite counts as zero. The length of the result does not depend on the patients.
        """
        ...


class Clipper:
    """Serves one sum. Each patient's norm passes through it once."""

    def __init__(self, bound: float, rule: Rule = FIXED) -> None:
        self._bound, self._rule, self._votes = bound, rule, 0.0
        self._longest = bound * (1 - MARGIN) * math.sqrt(1 - rule.votes * VOTE**2)

    def factors(self, norms: Tensor) -> Tensor:
        """Return what to multiply each patient's vector by: zero where its norm is not finite."""
        factors, relative = (self._longest / norms).clamp(max=1), norms / self._bound
        if (curve := self._rule.curve) is not None:
            lengths = np.interp(relative.cpu().numpy(), (0, *CURVE_NORMS), (0, *curve))
            factors = (self._longest * norms.new_tensor(lengths) / norms).nan_to_num(0, 0)
        if self._rule.votes:  # smooth, so that rounding cannot tip it
            self._votes += (2 / (1 + relative.square()) - 1).nan_to_num().sum().item()
        return torch.where(norms.isfinite(), factors, 0)

    def finish(self, total: Vector) -> Vector:
        weight = self._bound * (1 - MARGIN) * VOTE
        return np.append(total, weight * self._votes) if self._rule.votes else total


def zero_rows(rows: Tensor, keep: Tensor) -> Tensor:
    """Return `rows` with zeros except where `keep`. It selects, because zero times NaN is NaN."""
    return rows if keep.all() else torch.where(keep[:, None], rows, 0)

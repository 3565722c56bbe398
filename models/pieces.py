"""The forms that one parameter's part of a gradient may take."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..records.patients import Indices


@dataclass(frozen=True)
class ScaledRows:
    """A matrix that need not be formed: row `rows[i]` is `scales[i] * table[picks[i]]`."""

    height: int
    rows: Indices
    """Each occurs once, so nothing can cancel."""
    scales: NDArray[np.float32]
    picks: Indices
    table: Tensor
    lengths: NDArray[np.float64]
    """Of the rows of `table`."""

    def form(self) -> Tensor:
        bags = self.picks, np.arange(len(self.rows)), self.scales
        return sum_rows(self.height, self.rows, self.table, *bags)


Piece = Tensor | ScaledRows | None
"""A tensor is dense, or sparse in its rows. None is zero."""


def sum_rows(height: int, rows: Indices, table: Tensor, *bags: NDArray) -> Tensor:
    """Return a sparse matrix. `bags` are picks from `table`, where each row's begin, and scales."""
    where, picks, starts, scales = (torch.from_numpy(a).to(table.device) for a in (rows, *bags))
    values = nn.functional.embedding_bag(
        picks, table, starts, mode="sum", per_sample_weights=scales
    )
    return torch.sparse_coo_tensor(
        where[None], values, (height, table.shape[1]), check_invariants=False, is_coalesced=True
    )

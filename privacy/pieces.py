"""Measures and adds up patients' gradients, which come as a piece for each parameter."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from ..models.pieces import Piece, ScaledRows
from ..models.weights import to_tensor, zeros

Gradient = Sequence[Piece]

_RUN = 1024  # float32 squares that are added at once, which errs by less than clipping's margin
_DEFERRED = 1024  # pieces


def add(first: Piece, second: Piece) -> Piece:
    if first is None or second is None:
        return second if first is None else first
    first, second = (p.form() if isinstance(p, ScaledRows) else p for p in (first, second))
    return first + second


def merge_rows(piece: Piece) -> Piece:
    """Add up the entries that a sparse piece has for one row. Only then can it be measured."""
    return piece.coalesce() if isinstance(piece, Tensor) and piece.is_sparse else piece


def measure(gradient: Gradient) -> Tensor:
    """Return the L2 norm, in float64."""
    parts = [torch.zeros(0, dtype=torch.float64)]
    for piece in gradient:
        if isinstance(piece, ScaledRows):
            parts.append(torch.from_numpy(piece.scales * piece.lengths[piece.picks]))
        elif piece is not None:
            values = (piece.values() if piece.is_sparse else piece).flatten()
            whole = len(values) // _RUN
            runs = torch.linalg.vector_norm(values[: whole * _RUN].view(whole, _RUN), dim=1)
            parts += [runs, values[whole * _RUN :]]
    return torch.cat([part.to(parts[-1].device) for part in parts]).norm()


class Total:
    """A sum in float64, so that one patient changes the rounding of the others negligibly."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self._flat = zeros(sum(sizes), parameters[0].device)
        self._places = list(map(Tensor.view_as, self._flat.split(sizes), parameters, strict=True))
        self._deferred: dict[int, list[tuple[ScaledRows, float]]] = {}

    def add(self, gradient: Gradient, factor: float) -> None:
        for number, piece in enumerate(gradient):
            if isinstance(piece, ScaledRows):
                self._deferred.setdefault(number, []).append((piece, factor))
                if len(self._deferred[number]) == _DEFERRED:
                    self._settle(number)
            elif piece is not None:
                self._places[number].add_(piece, alpha=factor)

    def finish(self) -> Tensor:
        for number in list(self._deferred):
            self._settle(number)
        return self._flat

    def _settle(self, number: int) -> None:
        """Add the deferred pieces of one parameter, which share a table, as one product."""
        deferred, place = self._deferred.pop(number), self._places[number]
        scales = np.concatenate([np.float64(factor) * piece.scales for piece, factor in deferred])
        rows = np.concatenate([piece.rows for piece, _ in deferred])
        picks = np.concatenate([piece.picks for piece, _ in deferred])
        used = np.bincount(picks) > 0
        table = deferred[0][0].table[torch.from_numpy(np.flatnonzero(used))].double()
        mix = csr_array((scales, (rows, used.cumsum()[picks] - 1)), (len(place), len(table)))
        place.addmm_(to_tensor(mix, place.device), table)

"""A deep coder's clipped sum.

Each patient's gradient is formed, measured and added in turn. The vector that is measured is the
very one that is added, so the bound holds however it was rounded, in any precision.
"""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..models.corpus import Corpus
from ..models.deep import RECORDS_AT_ONCE, DeepCoder, Reader
from ..models.layers import Dropout
from ..models.scores import cross_entropy
from ..models.weights import count_weights, trainable
from ..records.patients import Indices, Patients
from .clipping import clip_factors
from .noise import Vector

_logger = logging.getLogger(__name__)

Gradient = Sequence[Tensor | None]
"""A piece for each trainable parameter: dense, sparse in its rows, or absent."""

_RUN = 1024  # float32 squares that are added at once, which errs by less than clipping's margin


class DeepGradients:
    def __init__(
        self, model: DeepCoder, corpus: Corpus, patients: Patients, dropout: Dropout
    ) -> None:
        self.model, self.records_at_once = model, RECORDS_AT_ONCE
        self._corpus, self._dropout, self._grouping = corpus, dropout, patients.grouping
        self._labels = torch.from_numpy(patients.labels).to(model.kept_codes.device)
        self._parameters = trainable(model)
        self.fault: Exception | None = None
        """Why a record last counted as zero."""

    def __call__(self, patients: Indices, *, bound: float) -> Vector:
        while True:
            try:
                return self._sum(patients, bound).cpu().numpy()
            except Exception as error:
                if not _is_out_of_memory(error) or self.records_at_once == 1:
                    raise
            self.records_at_once = max(1, self.records_at_once // 4)
            _logger.warning(f"Memory ran out. Now reading {self.records_at_once} records at once.")

    def _sum(self, patients: Indices, bound: float) -> Tensor:
        total = self._labels.new_zeros(count_weights(self.model), dtype=torch.float64)
        places = total.split([parameter.numel() for parameter in self._parameters])
        places = [place.view_as(p) for place, p in zip(places, self._parameters, strict=True)]
        by_record = self._differentiate_all(self._grouping.records_of(patients))
        for records in self._grouping.sizes[patients].tolist():
            gradient = next(by_record)
            for _ in range(1, records):
                gradient = [_add(*pair) for pair in zip(gradient, next(by_record), strict=True)]
            pieces = [
                (place, piece.coalesce() if piece.is_sparse else piece)
                for place, piece in zip(places, gradient, strict=True)
                if piece is not None
            ]
            norm = _measure([piece for _, piece in pieces]) / records
            if pieces and (factor := clip_factors(norm, bound=bound).item() / records):
                for place, piece in pieces:
                    if piece.is_sparse:
                        place.index_add_(
                            0, piece.indices()[0], piece.values().double(), alpha=factor
                        )
                    else:
                        place.add_(piece, alpha=factor)
            del gradient, pieces  # before the next is made
        return total

    def _differentiate_all(self, records: Indices) -> Iterator[Gradient]:
        for group in np.split(
            records, range(self.records_at_once, len(records), self.records_at_once)
        ):
            read = self.model.prepare(self._corpus, group)
            yield from (self._differentiate(read, record) for record in group.tolist())
            del read

    def _differentiate(self, read: Reader, record: int) -> Gradient:
        """A record that cannot be read counts as zero. An error would show that it exists."""
        try:
            scores = self.model.classify(read(record, self._dropout)[None])
            loss = cross_entropy(scores, self._labels[record : record + 1])
            return torch.autograd.grad(loss, self._parameters, allow_unused=True)
        except Exception as error:
            if _is_out_of_memory(error):
                raise
            if self.fault is None:
                _logger.error(f"The model cannot read some records, which count as zero: {error}")
            self.fault = error.with_traceback(None)
            return [None] * len(self._parameters)


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return (first.coalesce() + second.coalesce()) if first.is_sparse else first + second


def _measure(pieces: list[Tensor]) -> Tensor:
    """Return the L2 norm of all `pieces` together, in float64."""
    norms = []
    for piece in pieces:
        values = (piece.values() if piece.is_sparse else piece).flatten()
        whole = len(values) - len(values) % _RUN
        norms.append(
            torch.linalg.vector_norm(values[:whole].view(-1, _RUN), dim=1) if whole else values[:0]
        )
        norms.append(values[whole:])
    return torch.cat(norms or [torch.zeros(0)]).double().norm()


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(
        error
    )

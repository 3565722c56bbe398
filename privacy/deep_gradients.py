"""A deep coder's clipped sum.

Each patient's gradient is found, measured and added in turn. The numbers that are measured are the
very ones that are added, so the bound holds however it was rounded, in any precision.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from ..models.composite import DeepComposite
from ..models.context import CaseCoder
from ..models.corpus import Corpus
from ..models.deep import DeepCoder, Reader, is_out_of_memory
from ..models.layers import Dropout
from ..models.weights import trainable
from ..records.patients import Indices, Patients
from .clipping import FIXED, Clipper, Rule
from .noise import Vector
from .pieces import Gradient, Total, add, measure, merge_rows

RECORDS_AT_ONCE = 1024

_logger = logging.getLogger(__name__)


class DeepGradients:
    def __init__(
        self,
        model: DeepCoder | DeepComposite | CaseCoder,
        corpus: Corpus,
        patients: Patients,
        dropout: Dropout,
    ) -> None:
        self.model, self.records_at_once = model, RECORDS_AT_ONCE
        self._corpus, self._dropout, self._grouping = corpus, dropout, patients.grouping
        self._loss = model.teach(patients)
        self._parameters = trainable(model)
        self.fault: Exception | None = None
        """Why a record last counted as zero."""

    def __call__(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        while True:
            try:
                with _in_fixed_order() if self._parameters[0].is_cuda else nullcontext():
                    return self._sum(patients, Clipper(bound, rule))
            except Exception as error:
                if not is_out_of_memory(error) or self.records_at_once == 1:
                    raise
            self.records_at_once = max(1, self.records_at_once // 4)
            _logger.warning(f"Memory ran out. Now reading {self.records_at_once} records at once.")

    def _sum(self, patients: Indices, clipper: Clipper) -> Vector:
        total = Total(self._parameters)
        by_record = self._differentiate_all(self._grouping.records_of(patients))
        for records in self._grouping.sizes[patients].tolist():
            gradient = list(map(merge_rows, next(by_record)))
            for _ in range(1, records):
                gradient = list(map(merge_rows, map(add, gradient, next(by_record), strict=True)))
            if factor := clipper.factors(measure(gradient) / records).item():
                total.add(gradient, factor / records)
            del gradient  # before the next is made
        return clipper.finish(total.finish().cpu().numpy())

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
            vector, complete, further_loss = read(record, self._dropout)
            loss = self._loss(vector[None], np.array([record])) + further_loss
            return complete(torch.autograd.grad(loss, self._parameters, allow_unused=True))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if self.fault is None:
                _logger.error(f"The model cannot read some records, which count as zero: {error}")
            self.fault = error.with_traceback(None)
            return [None] * len(self._parameters)


@contextmanager
def _in_fixed_order() -> Iterator[None]:
    """Some GPU kernels add in whatever order their threads finish, which other work can sway."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)

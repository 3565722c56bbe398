"""The yardsticks of all of a study's tasks, for the kinds that give no one code."""

import math
from typing import Any

import numpy as np
import polars as pl
import torch
from scipy.sparse import csr_array, hstack

from ..models.blueprint import Blueprint, Noised
from ..models.corpus import Corpus
from ..models.design import Coder
from ..models.heads import LabelsHead, SurvivalHead, build_heads
from ..models.quality import Measures
from ..records.patients import MISSING, Indices, Patients
from ..study.schema import Study
from .yardsticks import Findings, Labels, Survival, Truths

_OUTPUTS_AT_ONCE = 2**22
_RECORDS_AT_ONCE = 4096
_LENGTH = 0.999  # so that clipping, which would bias the counts, has nothing to do


class Panel:
    def __init__(self, study: Study, blueprint: Blueprint) -> None:
        heads, self._names = build_heads(study, blueprint), list(study.tasks)
        self._yardsticks = [
            Survival(head) if isinstance(head, SurvivalHead) else Labels(head, blueprint)
            for head in heads
            if isinstance(head, SurvivalHead | LabelsHead)
        ]
        self._widths = [len(head.start) for head in heads]
        self.size = sum(1 + own.size for own in self._yardsticks)
        # A twentieth of each task's part goes to counting its patients.
        self._of_count, self._of_rest = (_LENGTH * math.sqrt(s / len(heads)) for s in (0.05, 0.95))

    @torch.no_grad()
    def conclude(self, coder: Coder, corpus: Corpus, records: Indices) -> list[Findings]:
        room, pieces = max(1, min(_RECORDS_AT_ONCE, _OUTPUTS_AT_ONCE // sum(self._widths))), []
        for some in np.split(records, range(room, len(records), room)):
            outputs = coder(corpus, some).cpu().double().nan_to_num().split(self._widths, dim=1)
            pieces.append(
                [y.conclude(own) for y, own in zip(self._yardsticks, outputs, strict=True)]
            )
        return [Findings.join(list(own)) for own in zip(*pieces, strict=True)]

    def publish(self, found: list[Findings]) -> list[pl.Series]:
        pairs = zip(self._yardsticks, found, strict=True)
        return [column for yardstick, own in pairs for column in yardstick.publish(own)]

    def _look_up(self, task: int, patients: Patients, records: Indices) -> tuple[Indices, Truths]:
        """Return which of `records` have anything to be judged on, and what."""
        rows = np.flatnonzero(patients.labels[records, task] != MISSING)
        own, name = records[rows], self._names[task]
        owners = patients.grouping.owners[own]
        return rows, Truths(patients.labels[own, task], patients.targets[name].gather(own), owners)

    def measure(
        self, found: list[Findings], patients: Patients, records: Indices
    ) -> dict[str, Measures]:
        """Return exact figures for `records`. `found` is of all the records of `patients`."""
        measures = {}
        for task, (name, yardstick) in enumerate(zip(self._names, self._yardsticks, strict=True)):
            rows, truths = self._look_up(task, patients, records)
            figures: dict[str, Any] = {
                "records": len(rows),
                "patients": len(np.unique(truths.owners)),
            }
            if len(rows):
                figures |= yardstick.measure(found[task][records[rows]], truths)
            measures[name] = Measures(**figures)
        return measures

    def describe(
        self, coder: Coder, corpus: Corpus, patients: Patients, some: Indices
    ) -> csr_array:
        """Return [some, size]: each patient's vector, which is the mean of their records'."""
        records, blocks = patients.grouping.records_of(some), []
        owners = np.repeat(np.arange(len(some)), patients.grouping.sizes[some])
        for task, found in enumerate(self.conclude(coder, corpus, records)):
            rows, truths = self._look_up(task, patients, records)
            shares = 1 / np.bincount(owners[rows])[owners[rows]]
            means = csr_array(
                (shares, (owners[rows], np.arange(len(rows)))), (len(some), len(rows))
            )
            own = self._yardsticks[task].describe(found[rows], truths)
            blocks += [
                csr_array(means.sum(axis=1)[:, None] * self._of_count),
                means @ own * self._of_rest,
            ]
        return csr_array(hstack(blocks, format="csr"))

    def read(self, total: Noised) -> dict[str, Measures]:
        """Return the figures that the noised sum of the patients' vectors gives."""
        ends, measures = np.cumsum([1 + own.size for own in self._yardsticks]), {}
        parts = zip(self._names, self._yardsticks, np.split(total.values, ends[:-1]), strict=True)
        for name, yardstick, values in parts:
            figures = yardstick.read(
                Noised(values[1:] / self._of_rest, total.deviation / self._of_rest)
            )
            measures[name] = Measures(patients=max(0, round(values[0] / self._of_count)), **figures)
        return measures

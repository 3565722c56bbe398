"""Counts of patients, labels and words, each bounded for a patient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array, hstack

from ..models.blueprint import describe_patients
from ..models.heads import mark_codes
from ..records.patients import Grouping, Indices, Patients, flatten_lists
from ..study.schema import StudyFile
from .clipping import FIXED, Clipper, Rule
from .noise import Vector


@dataclass(frozen=True)
class RowSum:
    """The clipped sum of the rows of a matrix with one row for each patient."""

    rows: csr_array

    def __call__(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        rows, clipper = self.rows[patients], Clipper(bound, rule)
        norms = abs(rows).power(rule.order).sum(axis=1) ** (1 / rule.order)
        return clipper.finish(clipper.factors(torch.from_numpy(norms)).numpy() @ rows)


def count_patients(grouping: Grouping) -> RowSum:
    return RowSum(csr_array(describe_patients(grouping)))


def count_labels(patients: Patients, sizes: Sequence[int]) -> RowSum:
    """Count every code of the public lists, whose `sizes` are given, task after task.

    A patient has one vote in each task, spread over their records that have a label in it.
    """
    records, tasks = np.nonzero(patients.labels >= 0)
    columns = patients.labels[records, tasks] + np.cumsum([0, *sizes])[tasks]
    owners = patients.grouping.owners[records]
    ballots = owners * len(sizes) + tasks
    votes = 1 / np.bincount(ballots)[ballots]
    return RowSum(csr_array((votes, (owners, columns)), (len(patients.grouping), sum(sizes))))


def count_codes(study: StudyFile, patients: Patients) -> RowSum:
    """Count every code of tasks that give a record several."""
    marks = [
        mark_codes(task, *flatten_lists(patients.targets[name]))
        for name, task in study.tasks.items()
    ]
    return average_records(csr_array(hstack(marks, format="csr")), patients.grouping.owners)


def count_words(grouping: Grouping, mentions: csr_array) -> RowSum:
    """Count every bucket of words. Clipping gives a patient's words a total length of one."""
    records = np.arange(len(grouping.owners))
    shape = (len(grouping), len(records))
    by_patient = csr_array((np.ones(len(records)), records, grouping.starts), shape)
    return RowSum(by_patient @ mentions.astype(bool))


def average_records(by_record: csr_array, owners: Indices) -> RowSum:
    """Give each patient the mean of their records' rows."""
    sizes, records = np.bincount(owners), np.arange(len(owners))
    means = csr_array((1 / sizes[owners], (owners, records)), (len(sizes), len(owners)))
    return RowSum(means @ by_record)

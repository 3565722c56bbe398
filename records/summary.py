"""How a file fits a study. These figures are exact, so they never leave the registry."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..study.schema import StudyFile
from .patients import MISSING
from .reading import Reading, Rejection, read_records


@dataclass(frozen=True)
class Summary:
    patients: int
    records: int
    labels: dict[str, dict[str, int]]
    """Task, then code, then the number of records, commonest first."""
    missing: dict[str, int]
    """For each task, the records that have no label."""
    rejected: list[Rejection]


def check(study: StudyFile, path: str | Path) -> Summary:
    """Count the patients, records and labels in a file, and list every value that is not used."""
    return summarise(study, read_records(path, study))


def summarise(study: StudyFile, reading: Reading) -> Summary:
    patients = reading.patients
    labels, missing = {}, {}
    for (name, task), column in zip(study.tasks.items(), patients.labels.T, strict=True):
        counts = np.bincount(column[column >= 0])
        commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        labels[name] = {task.code_list.codes[i]: int(counts[i]) for i in commonest}
        missing[name] = int((column == MISSING).sum())
    return Summary(len(patients.grouping), len(patients.texts), labels, missing, reading.rejected)

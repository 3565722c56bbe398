"""How files fit a study. These figures are exact, so they never leave the registry."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..study.pieces import Rejection
from ..study.schema import StudyFile
from .inputs import describe_inputs
from .patients import MISSING, flatten_lists
from .reading import Reading, read_records
from .sources import Files, as_source

_QUANTILES = {"shortest": 0, "median": 0.5, "p95": 0.95, "longest": 1}


@dataclass(frozen=True)
class Summary:
    patients: int
    records: int
    labels: dict[str, dict[str, int]]
    """Task, then code, then the number of records, commonest first."""
    missing: dict[str, int]
    """For each task, the records that have no label."""
    text_lengths: dict[str, int]
    """In characters. Empty if no record is used."""
    patients_read: int
    records_read: int
    left_out: dict[str, int]
    """The records that are read but not used, by cause."""
    rejected: list[Rejection]
    skipped_files: list[str] = field(default_factory=list)
    labelled: dict[str, int] = field(default_factory=dict)
    """For each task, the records that have a label which can be read."""
    inputs: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each input but the text, the records that lack it, and those outside its bounds."""


def check(study: StudyFile, files: Files) -> Summary:
    """Count the patients, records and labels in files, and list every value that is not used."""
    source = as_source(files)
    summary = summarise(study, read_records(source, study))
    return replace(summary, skipped_files=[str(path) for path in source.skipped])


def summarise(study: StudyFile, reading: Reading) -> Summary:
    patients, lengths = reading.patients, reading.lengths
    labels, missing = {}, {}
    for (name, task), column in zip(study.tasks.items(), patients.labels.T, strict=True):
        missing[name], codes = int((column == MISSING).sum()), task.code_list.codes
        if task.kind == "labels":
            column = flatten_lists(patients.targets[name])[0]
        elif task.intervals:
            column = np.where(column < 0, column, column % task.exits % 2)
            codes = "censored", "event"
        elif task.kind == "incidence":
            column, codes = np.minimum(column, 0), ("counted",)
        counts = np.bincount(column[column >= 0])
        commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        labels[name] = {codes[i]: int(counts[i]) for i in commonest}
    return Summary(
        patients=len(patients.grouping),
        records=len(lengths),
        labels=labels,
        missing=missing,
        text_lengths={
            n: int(np.quantile(lengths, q)) for n, q in _QUANTILES.items() if lengths.any()
        },
        patients_read=reading.patients_read,
        records_read=len(lengths) + sum(reading.left_out.values()),
        left_out=reading.left_out,
        rejected=reading.rejected,
        labelled=dict(zip(study.tasks, (patients.labels >= 0).sum(axis=0).tolist(), strict=True)),
        inputs=describe_inputs(patients.inputs, study.data),
    )

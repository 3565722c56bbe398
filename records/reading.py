"""Reads a file of reports as a study describes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..study.codes import CodeList, UnreadableCode
from ..study.schema import StudyFile
from ..study.tables import Table, read_table
from .identifiers import names_nobody, read_identifiers
from .patients import MISSING, UNREADABLE, Patients, group_by_patient


@dataclass(frozen=True)
class Rejection:
    """A value that was not used. It stays on the machine that read the file."""

    row: int
    column: str
    value: str
    reason: str

    def __str__(self) -> str:
        return f"row {self.row}, column {self.column!r}: {self.value!r} {self.reason}"


@dataclass(frozen=True)
class Reading:
    patients: Patients
    rejected: list[Rejection]
    others: pl.DataFrame
    """The further columns that were asked for, one row for each of `patients`' records."""


def read_records(
    path: str | Path, study: StudyFile, *, others: Sequence[str] = (), optional: bool = False
) -> Reading:
    """Read labelled records and group them by patient. With `optional`, `others` may be absent.

    A record without a patient or a text is left out, and an unreadable label is not learnt from.
    Both are listed in `rejected`.
    """
    patient = study.data.patient
    required = [patient, study.data.text, *study.label_columns.values()]
    table = read_table(Path(path), required if optional else [*required, *others], others)
    identifiers = read_identifiers(table, patient)
    present = [name for name in others if name in table.columns]
    return group_records(table, identifiers, study, patient_column=patient, others=present)


def group_records(
    table: Table,
    identifiers: pl.Series,
    study: StudyFile,
    *,
    patient_column: str,
    others: Sequence[str] = (),
) -> Reading:
    """Interpret a table whose patients are known. No value in it can raise an error."""
    text = study.data.text
    anonymous = names_nobody(identifiers)
    blank = ~table.columns[text].str.contains(r"\S")
    rejected = [
        *reject_anonymous(table, patient_column, anonymous),
        *_reject(table, text, blank, "holds no text, so the record is left out"),
    ]
    labels = []
    for task, column in study.label_columns.items():
        positions, unreadable = _read_labels(table, column, study.tasks[task].code_list)
        labels.append(positions)
        rejected += unreadable
    usable = ~(anonymous | blank)
    patients, order = group_by_patient(
        identifiers.filter(usable),
        table.columns[text].filter(usable),
        np.stack(labels, axis=1)[usable.to_numpy()],
    )
    return Reading(
        patients,
        sorted(dict.fromkeys(rejected), key=lambda rejection: rejection.row),
        pl.DataFrame([table.columns[name].filter(usable).gather(order) for name in others]),
    )


def reject_anonymous(table: Table, column: str, anonymous: pl.Series) -> list[Rejection]:
    return _reject(table, column, anonymous, "names no patient, so the record is left out")


def _read_labels(
    table: Table, column: str, codes: CodeList
) -> tuple[NDArray[np.int64], list[Rejection]]:
    typed = table.columns[column]
    positions: dict[str, int] = {}
    reasons: dict[str, str] = {}
    for value in typed.unique():
        try:
            code = codes.read(value)
            positions[value] = MISSING if code is None else codes.positions[code]
        except UnreadableCode as error:
            positions[value], reasons[value] = UNREADABLE, str(error)
    labels = typed.replace_strict(positions, return_dtype=pl.Int64).cast(pl.Int64)
    bad = labels == UNREADABLE
    rejected = [
        Rejection(row, column, value[:80], reasons[value])
        for row, value in zip(table.rows.filter(bad), typed.filter(bad), strict=True)
    ]
    return labels.to_numpy(), rejected


def _reject(table: Table, column: str, bad: pl.Series, reason: str) -> list[Rejection]:
    values = zip(table.rows.filter(bad), table.columns[column].filter(bad), strict=True)
    return [Rejection(row, column, value[:80], reason) for row, value in values]

"""Reads a file of reports as a study describes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..study.codes import CodeList, UnreadableCode
from ..study.errors import EpsiloError
from ..study.schema import StudyFile
from ..study.tables import Table, read_table
from .patients import MISSING, UNREADABLE, Patients, group_by_patient

# What exports write where they have no identifier. Taken as one, it would merge strangers, so
# it would cost accuracy but never privacy; `NA` may be a real identifier and is left alone.
_NO_IDENTIFIER = ["", "#n/a", "n/a", "null", "nan"]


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


def read_records(path: str | Path, study: StudyFile, *, others: Sequence[str] = ()) -> Reading:
    """Read labelled records and group them by patient.

    A record without a patient or a text is left out, and an unreadable label is not learnt from.
    Both are listed in `rejected`.
    """
    patient, text = study.data.patient, study.data.text
    table = read_table(Path(path), [patient, text, *study.label_columns.values(), *others])
    identifiers = _read_identifiers(table, patient)
    anonymous = identifiers.is_in(_NO_IDENTIFIER)
    blank = ~table.columns[text].str.contains(r"\S")
    rejected = [
        *_reject(table, patient, anonymous, "names no patient, so the record is left out"),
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


def _read_identifiers(table: Table, column: str) -> pl.Series:
    """Return identifiers in one spelling each: a patient split in two is exposed twice."""
    identifiers = (
        table.columns[column]
        .str.normalize("NFKC")
        .str.replace_all(r"\p{Cf}", "")
        .str.replace_all(r"\s+", " ")
        .str.strip_chars()
        .str.to_lowercase()
    )
    distinct = identifiers.unique().sort()
    if len(rounded := distinct.filter(distinct.str.contains(r"^\d[.,]\d+e\+\d+$"))):
        raise EpsiloError(
            f"{table.path}, column {column!r}: {rounded[0]!r} is an identifier that a spreadsheet "
            "rounded. Export the column again as text."
        )
    stems = distinct.str.replace(r"^0*(\d+?)(?:[.,]0+)?$", "$1")
    if len(clashing := stems.filter(stems.is_duplicated())):
        first, second = distinct.filter(stems == clashing[0])[:2]
        raise EpsiloError(
            f"{table.path}, column {column!r}: {first!r} and {second!r} may be one patient, "
            "changed by a spreadsheet. Give each patient one spelling."
        )
    return identifiers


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

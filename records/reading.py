"""Reads reports as a study describes them."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from ..study.codes import UnreadableCode, recoder
from ..study.names import column_key
from ..study.pieces import Rejection
from ..study.relations import find_screen
from ..study.schema import Filter, StudyFile, Task
from .filters import meets
from .identifiers import normalise
from .intake import DIGEST, FILE, MARKS, PART, PATIENT, RECORD, ROW, VERSION, Intake, digest, reject
from .patients import INAPPLICABLE, MISSING, UNREADABLE, Indices, Patients, group_by_patient
from .sources import Files, Source, as_source
from .texts import Spool, SpooledTexts

_SPAN, _LENGTH = "the span", "the length"
_NO_TEXT = "holds no text, so the record is left out"

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    patients: Patients
    rejected: list[Rejection]
    others: pl.DataFrame
    """The further columns that were asked for, one row for each of `patients`' records."""
    lengths: Indices
    """Of the same records' texts, in characters."""
    left_out: dict[str, int]
    """How many records are not used, by cause."""
    patients_read: int
    """With those who have no record left."""

    def warn_of_unused(self, source: Source) -> None:
        if self.rejected:
            _logger.warning(
                f"{source}: {len(self.rejected):,} values are not used; `epsilo check` lists them. "
                f"The first is at {self.rejected[0]}."
            )
        source.warn_of_skipped()


def read_records(
    files: Files, study: StudyFile, *, others: Sequence[str] = (), optional: bool = False
) -> Reading:
    """Read labelled records and group them by patient. With `optional`, `others` may be absent.

    A record without a patient or a text is left out, and an unreadable label is not learnt from.
    Both are listed in `rejected`.
    """
    intake = Intake(as_source(files), study.data.patient)
    pieces = intake.read(study.columns if optional else [*study.columns, *others], others)
    reading = group_records(pieces, study, others=others)
    order = {str(path): place for place, path in enumerate(intake.source.files)}
    rejected = [*intake.rejected, *reading.rejected]
    return replace(
        reading,
        rejected=sorted(rejected, key=lambda own: (order.get(own.file, 0), own.row)),
        others=reading.others.select(n for n in others if column_key(n) in intake.columns),
        left_out=dict(intake.left_out) | reading.left_out,
    )


def read_loosely(files: Files, study: StudyFile) -> Patients:
    """Read every report, with what labels it has. One that names no patient is its own."""
    source, data = as_source(files), study.data
    optional = [data.patient, *study.label_columns.values()]

    def mark() -> Iterator[pl.DataFrame]:
        tables = source.read([data.text], optional, training=source.linkage is not None)
        for number, table in enumerate(tables):
            blank = pl.repeat("", len(table.rows), eager=True)
            named = normalise(table.columns.get_column(data.patient, default=blank))
            own = f"{number} " + pl.int_range(len(blank), eager=True).cast(pl.String)
            marks = {PATIENT: named.zip_with(named != "", own), RECORD: blank, ROW: table.rows}
            marks |= {VERSION: pl.lit(None, pl.String), FILE: pl.lit(table.name)}
            columns = table.columns.rename(column_key)
            yield columns.with_columns(pl.lit(0, pl.Int64).alias(PART), **marks)

    unfiltered = study.model_copy(update={"data": data.model_copy(update={"filter": Filter()})})
    reading = group_records(mark(), unfiltered)
    reading.warn_of_unused(source)
    return reading.patients


def group_records(
    pieces: Iterable[pl.DataFrame],
    study: StudyFile,
    *,
    others: Sequence[str] = (),
    folder: Path | None = None,
) -> Reading:
    """Interpret records as an `Intake` yields them. Their texts go to a spool in `folder`.

    No value can raise an error, and what becomes of a record depends on its own patient's alone.
    """
    spool, text = Spool(folder), column_key(study.data.text)
    records = _set_texts_aside(pieces, study, others, spool)
    patients_read, left_out, rejected = records[PATIENT].n_unique(), Counter[str](), []

    def keep(which: pl.Series, cause: str) -> pl.DataFrame:
        left_out[cause] += len(which) - int(which.sum())
        return records.filter(which)

    def column(name: str) -> pl.Series:
        """The name is for messages. Polars would take one like ^x$ for a pattern."""
        return records[column_key(name)].alias(name.lstrip("^*"))

    records = keep(_find_standing(records), "replaced")
    for condition in study.data.filter.conditions:
        verdicts, reasons = _read_values(column(condition.column), partial(meets, condition))
        reasons = {
            value: f"{why}, so the filter leaves the record out" for value, why in reasons.items()
        }
        rejected += reject(records, column(condition.column), verdicts == UNREADABLE, reasons)
        records = keep(verdicts == 1, "filtered")
    blank = records[text].is_not_null()
    rejected += reject(records, column(study.data.text), blank, _NO_TEXT)
    labels = []
    for task, name in study.label_columns.items():
        positions, reasons = _read_values(column(name), _label_reader(study.tasks[task]))
        rejected += reject(records, column(name), positions == UNREADABLE, reasons)
        labels.append(positions.filter(~blank).to_numpy())
    records = keep(~blank, "no_text")

    texts = SpooledTexts(spool, records[_SPAN].to_numpy())
    patients, order = group_by_patient(records[PATIENT], texts, _screen(study, labels))
    return Reading(
        patients,
        list(dict.fromkeys(rejected)),
        pl.DataFrame([column(name).gather(order) for name in others]),
        records[_LENGTH].to_numpy().astype(np.int64)[order],
        dict(+left_out),
        patients_read,
    )


def _screen(study: StudyFile, by_task: list[Indices]) -> Indices:
    """Return [records, tasks], in which only a record that screens positive has other labels."""
    labels = np.stack(by_task, axis=1)
    if screen := find_screen(study):
        verdicts = by_task[screen.task]
        otherwise = np.where(verdicts >= 0, INAPPLICABLE, MISSING)
        labels = np.where((verdicts == screen.positive)[:, None], labels, otherwise[:, None])
        labels[:, screen.task] = verdicts
    return labels


def _set_texts_aside(
    pieces: Iterable[pl.DataFrame], study: StudyFile, others: Sequence[str], spool: Spool
) -> pl.DataFrame:
    """Return all the records, with null in place of each text that is not blank."""
    keys = list(dict.fromkeys(map(column_key, [*study.columns, *others])))
    text, slim = pl.col(keys[0]), []
    for piece in itertools.chain([pl.DataFrame(schema=MARKS)], pieces):
        piece = piece.with_columns(pl.lit("").alias(key) for key in keys if key not in piece)
        slim.append(
            piece.select(
                *MARKS,
                *keys[1:],
                pl.when(~text.str.contains(r"\S")).then(pl.lit("")).alias(keys[0]),
                digest(list(dict.fromkeys(map(column_key, study.columns)))),
                text.str.len_chars().alias(_LENGTH),
                pl.Series(_SPAN, spool.append(piece[keys[0]]), pl.Array(pl.Int64, 2)),
            )
        )
    return pl.concat(slim)


def _find_standing(records: pl.DataFrame) -> pl.Series:
    """Return which records no other replaces.

    One with a name is replaced by a later version. One without is replaced only by its exact
    copy in a later file, so that reading a file twice changes nothing.
    """
    unnamed = pl.col(RECORD) == ""
    numbered = records.select(PATIENT, RECORD, VERSION, PART, pl.when(unnamed).then(DIGEST))
    numbered = numbered.with_row_index("number")
    # Most records have no rival, and need not be sorted.
    rivals = numbered.filter(pl.struct(PATIENT, RECORD, DIGEST).hash().is_duplicated())
    copy = pl.when(unnamed).then(pl.int_range(pl.len()).over(PATIENT, RECORD, DIGEST, PART))
    rivals = rivals.with_columns(copy=copy).sort(VERSION, "number", nulls_last=True)
    replaced = rivals.filter(~pl.struct(PATIENT, RECORD, DIGEST, "copy").is_last_distinct())
    return ~numbered["number"].is_in(replaced["number"].implode())


def _label_reader(task: Task) -> Callable[[str], int]:
    codes, recode = task.code_list, recoder(task.recode)
    return lambda typed: MISSING if (c := codes.read(recode(typed))) is None else codes.positions[c]


def _read_values(typed: pl.Series, read: Callable[[str], int]) -> tuple[pl.Series, dict[str, str]]:
    """Return what `read` makes of each value, or `UNREADABLE`, and the reasons for those."""
    numbers, reasons = {}, {}
    for value in typed.unique():
        try:
            numbers[value] = int(read(value))
        except UnreadableCode as error:
            numbers[value], reasons[value] = UNREADABLE, str(error)
    return typed.replace_strict(numbers, return_dtype=pl.Int64).cast(pl.Int64), reasons

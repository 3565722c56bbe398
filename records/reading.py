"""Reads reports as a study describes them."""

import itertools
import logging
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from ..study.codes import UnreadableCode
from ..study.errors import EpsiloError
from ..study.filters import Ages, Sites, Years
from ..study.names import column_key
from ..study.pieces import Rejection
from ..study.relations import find_screen
from ..study.schema import StudyFile
from .cells import Cells
from .events import Histories
from .filters import meets
from .identifiers import normalise
from .inputs import read_inputs
from .intake import DIGEST, FILE, MARKS, PART, PATIENT, RECORD, ROW, VERSION, Intake, digest, reject
from .patients import INAPPLICABLE, MISSING, Indices, Patients, group_by_patient, take_rows
from .sources import Files, Source, as_source
from .targets import read_targets
from .texts import Spool, SpooledTexts

_SPAN, _LENGTH, _BLANK = "the span", "the length", "the blank"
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
    required = study.columns if optional else [*study.columns, *others]
    # Events and the facts about their patients come in files of their own.
    pieces = intake.read([] if study.data.events else required, [*required, *others])
    reading = group_records(pieces, study, others=others)
    if study.data.events:
        require_columns(intake.source, required, intake.columns)
    order = {str(path): place for place, path in enumerate(intake.source.files)}
    rejected = [*intake.rejected, *reading.rejected]
    return replace(
        reading,
        rejected=sorted(rejected, key=lambda own: (order.get(own.file, 0), own.row)),
        others=reading.others.select(n for n in others if column_key(n) in intake.columns),
        left_out=dict(intake.left_out) | reading.left_out,
    )


def refuse_unlabelled(source: object) -> EpsiloError:
    return EpsiloError(
        f"{source}: No record has a patient, the inputs and a label of the study. `epsilo check` "
        "says what is wrong."
    )


def require_columns(source: object, names: Iterable[str], keys: Container[str]) -> None:
    for name in names:
        if column_key(name) not in keys:
            raise EpsiloError(f"{source}: No file has the column {name!r}. Give the one that does.")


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

    reading = group_records(mark(), study.unfiltered())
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
    spool, data = Spool(folder), study.data
    records = _set_texts_aside(pieces, study, others, spool)
    patients_read, left_out, rejected = records[PATIENT].n_unique(), Counter[str](), []

    def keep(which: pl.Series, cause: str) -> Cells:
        left_out[cause] += len(which) - int(which.sum())
        return Cells(cells.records.filter(which), rejected)

    cells = Cells(records, rejected)
    cells = keep(_find_standing(records), "replaced")
    for condition in data.filter.conditions:
        cells = keep(_meet(cells, condition, by_patient=data.events is not None), "filtered")
    if not (data.is_text_only or data.events):  # or rows for other studies would thin the rest
        said = (pl.col(column_key(name)).str.contains(r"\S") for name in study.unfiltered().columns)
        speaks = cells.records.select(pl.any_horizontal(~pl.col(_BLANK), *said)).to_series()
        cells = keep(speaks.fill_null(False), "no_values")
    records, blank = cells.records, cells.records[_BLANK]
    if data.is_text_only:
        rejected += reject(
            records, pl.repeat("", len(blank), eager=True).alias(data.text), blank, _NO_TEXT
        )
        left_out["no_text"] += int(blank.sum())
    inputs, (labels, targets) = read_inputs(cells, data), read_targets(cells, study)
    traits = pl.DataFrame([cells.typed(name) for name in others])
    rows = np.flatnonzero(~blank) if data.is_text_only else np.arange(len(records))
    spans, lengths = records[_SPAN].to_numpy(), records[_LENGTH].to_numpy().astype(np.int64)
    if data.events:
        histories = Histories(cells, data.events)
        rows, has_text = histories.choose_texts(~blank.to_numpy())
        spans, lengths = spans[rows] * has_text[:, None], lengths[rows] * has_text
        inputs, traits = histories.join_inputs(inputs), histories.join_traits(traits)
        labels, targets = histories.join_targets(study, labels, targets)
    else:
        spans, lengths, labels = spans[rows], lengths[rows], labels[rows]
        inputs, targets, traits = (take_rows(own, rows) for own in (inputs, targets, traits))
    patients, order = group_by_patient(
        records[PATIENT].gather(rows),
        SpooledTexts(spool, spans),
        _screen(study, labels),
        inputs,
        targets,
    )
    return Reading(
        patients,
        list(dict.fromkeys(rejected)),
        take_rows(traits, order),
        lengths[order],
        dict(+left_out),
        patients_read,
    )


def _meet(cells: Cells, condition: Years | Ages | Sites, *, by_patient: bool) -> pl.Series:
    """Where a patient's rows are to be joined, one that meets the condition speaks for all."""

    def judge(typed: str) -> bool:
        try:
            return (not by_patient or bool(typed.strip())) and meets(condition, typed)
        except UnreadableCode as error:
            raise UnreadableCode(f"{error}, so the filter leaves the record out") from None

    met, patients = pl.Series(cells.read(condition.column, judge) == 1), cells.records[PATIENT]
    return patients.is_in(patients.filter(met).implode()) if by_patient else met


def _screen(study: StudyFile, labels: Indices) -> Indices:
    """Return [records, tasks], in which only a record that screens positive has other labels."""
    if screen := find_screen(study):
        verdicts = labels[:, screen.task]
        otherwise = np.where(verdicts >= 0, INAPPLICABLE, MISSING)
        labels = np.where((verdicts == screen.positive)[:, None], labels, otherwise[:, None])
        labels[:, screen.task] = verdicts
    return labels


def _set_texts_aside(
    pieces: Iterable[pl.DataFrame], study: StudyFile, others: Sequence[str], spool: Spool
) -> pl.DataFrame:
    """Return all the records, with a place in the spool for each text."""
    key = column_key(study.data.text) or _BLANK
    keys = list(dict.fromkeys([key, *map(column_key, [*study.columns, *others])]))
    text, slim = pl.col(key), []
    for piece in itertools.chain([pl.DataFrame(schema=MARKS)], pieces):
        piece = piece.with_columns(pl.lit("").alias(key) for key in keys if key not in piece)
        slim.append(
            piece.select(
                *MARKS,
                *keys[1:],
                *([] if key == _BLANK else [pl.lit("").alias(key)]),
                (~text.str.contains(r"\S")).fill_null(False).alias(_BLANK),
                digest(list(dict.fromkeys(map(column_key, study.columns)))),
                text.str.len_chars().alias(_LENGTH),
                pl.Series(_SPAN, spool.append(piece[key]), pl.Array(pl.Int64, 2)),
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

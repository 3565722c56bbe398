"""Gives each record of a source its patient and its place, for a study or for a registry's store.

The columns that say so have a space in their names, which no `column_key` has.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
import pyarrow as pa

from ..study.errors import EpsiloError
from ..study.files import name_place
from ..study.names import column_key
from ..study.pieces import Rejection, Table, split_by_size
from .identifiers import names_nobody, normalise, refuse_changed, trim_zeros
from .naaccr import STAND_INS
from .sources import Source

PATIENT, FILE, PART, ROW = "the patient", "the file", "the part", "the row"
RECORD, VERSION, DIGEST = "the record", "the version", "the digest"
MARKS = {
    PATIENT: pl.String,
    RECORD: pl.String,  # blank if the record has no name
    VERSION: pl.String,  # null unless the format ranks a record's copies
    FILE: pl.String,
    PART: pl.Int64,  # tells apart two files of one name
    ROW: pl.Int64,
}


@dataclass
class Intake:
    """One reading of a source. What it has found is complete once `read` is exhausted."""

    source: Source
    patient: str
    rejected: list[Rejection] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    columns: set[str] = field(default_factory=set)
    headed: bool = True
    """Whether headers, and no records, said which `columns` there are."""
    units: set[str] = field(default_factory=set)
    """The keys of the files' own columns that named the patients."""
    patients: pl.Series = field(default_factory=pl.Series)
    _namings: dict[Path, tuple[str, list[str]]] = field(default_factory=dict)
    """Each file's unit, and its columns."""

    def read(
        self, required: Sequence[str], optional: Sequence[str] = (), *, everything: bool = False
    ) -> Iterator[pl.DataFrame]:
        """Yield the records that have a patient: their `MARKS`, and columns under their keys."""
        if len(self._own_names()) > 1:
            raise EpsiloError(f"The mapping joins columns for {self.patient!r}. Give only one.")
        names: dict[str, str] = {}
        for name in (self.patient, *required, *optional, "record"):
            names.setdefault(column_key(name), name)
        needed = [names[key] for key in dict.fromkeys(map(column_key, (self.patient, *required)))]
        tables = self.source.read(needed, [*names.values()], everything=everything)
        parts, seen = {path: part for part, path in enumerate(self.source.files)}, []
        marked = (self._mark(table, parts[table.path]) for table in tables)
        # A folder may hold a file for each report.
        for several in split_by_size(marked, lambda own: 2**14 + int(own.estimated_size())):
            records = join_pieces(several)
            seen.append(records.select(*MARKS, digest(records.drop(*MARKS).columns)))
            yield records
        pa.default_memory_pool().release_unused()  # or Arrow keeps it for the whole study
        places = pl.concat(seen)
        spellings = places.unique(PATIENT, keep="first", maintain_order=True)
        refuse_changed(spellings.select(PATIENT, FILE, ROW), self.patient)
        _refuse_rivals(places)
        self._refuse_two_units()
        self.patients = spellings[PATIENT]

    def _refuse_two_units(self) -> None:
        units = {unit for unit, _ in self._namings.values()}
        for path, (unit, columns) in self._namings.items():
            if other := units.intersection(columns) - {unit}:
                raise EpsiloError(
                    f"{path}: This file names its patients by {unit!r}, and another by "
                    f"{min(other)!r}, which is here too. Make that the patient's column."
                )

    def _own_names(self) -> tuple[str, ...]:
        mapping = self.source.mapping
        return mapping.own_names(self.patient) if mapping else (self.patient,)

    def _mark(self, table: Table, part: int) -> pl.DataFrame:
        if self.patient in table.altered:
            raise EpsiloError(
                f"{table.path}, column {self.patient!r}: Some identifiers have become dates, or "
                "are too long for the floating-point type that holds them. Export them as text."
            )
        columns = table.columns.rename(column_key)
        typed, unit = table.columns[self.patient], column_key(self._own_names()[0])
        if (stand_in := STAND_INS.get(unit, "")) in columns and columns[stand_in].equals(typed):
            unit = stand_in
        if (record := columns.get_column("record", default=None)) is not None:
            record = normalise(record)
            record = trim_zeros(record.set(names_nobody(record), ""))
        records = columns.drop(column_key(self.patient)).with_columns(
            normalise(typed).alias(PATIENT),
            pl.lit("" if record is None else record).alias(RECORD),
            pl.lit(table.versions, pl.String).alias(VERSION),
            pl.lit(table.name).alias(FILE),
            pl.lit(part, pl.Int64).alias(PART),
            table.rows.alias(ROW),
        )
        anonymous = names_nobody(records[PATIENT])
        reason = "names no patient, so the record is left out"
        self.rejected += [*table.rejected, *reject(records, typed, anonymous, reason)]
        self.left_out += {"unlinked": table.unlinked, "no_patient": int(anonymous.sum())}
        self.columns.update(records.drop(*MARKS).columns)
        self.headed &= table.headed
        if len(records):
            self.units.add(unit)
            self._namings[table.path] = unit, records.columns
        return records.filter(~anonymous)


def join_pieces(pieces: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """A column that a piece lacks is blank in its records."""
    joined = pl.concat(pieces, how="diagonal")
    return joined.with_columns(pl.exclude(*MARKS).fill_null(""))


def digest(columns: Sequence[str]) -> pl.Expr:
    """Return a number that tells records apart by these columns. A blank counts as none."""
    hashes = (
        pl.when(pl.col(name) != "").then(pl.col(name).hash(zlib.crc32(name.encode()))).otherwise(0)
        for name in columns
    )
    return pl.sum_horizontal(pl.col(PATIENT).hash(), *hashes).alias(DIGEST)


def reject(
    records: pl.DataFrame, values: pl.Series, bad: pl.Series, reason: str | dict[str, str]
) -> list[Rejection]:
    """List the `bad` ones of a column's `values`. A `reason` may be given for each value."""
    if not bad.any():
        return []
    places = records.select(FILE, ROW).filter(bad).iter_rows()
    return [
        Rejection(
            file, row, values.name, value[:80], reason if isinstance(reason, str) else reason[value]
        )
        for (file, row), value in zip(places, values.filter(bad), strict=True)
    ]


def _refuse_rivals(places: pl.DataFrame) -> None:
    """Within one file, nothing says which of two rows for one record is the later."""
    identity = PART, PATIENT, RECORD
    named = places.filter(pl.col(RECORD) != "", pl.col(VERSION).is_null())
    rivals = named.filter(pl.struct(identity).hash().is_duplicated())
    rivals = rivals.unique([*identity, DIGEST], keep="first", maintain_order=True)
    rivals = rivals.filter(pl.struct(identity).is_duplicated()).sort(*identity, ROW)
    if len(rivals):
        raise EpsiloError(
            f"{name_place(rivals[FILE][0], rivals[ROW][0], rivals[ROW][1])}: These differ but have "
            f"one patient and record, {rivals[RECORD][0]!r}. Keep one, or give each its own record."
        )

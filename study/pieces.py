"""What every reader is asked for and gives back: named columns of text, a piece at a time."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from .errors import EpsiloError, suggest
from .files import name_place
from .names import column_key

MAX_FIELD = 10_000_000
"""Characters in one value. The longest real reports have about 100,000."""
MAX_COLUMNS = 5000
"""NAACCR defines under 1,000 items."""
PIECE_SIZE = 2**24
"""About how many bytes of values a piece holds."""

_CELL_SIZE = 16  # bytes that even a blank takes
_PATIENT = column_key("patient_id")

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rejection:
    """A value that was not used. It stays on the machine that read the file."""

    file: str
    row: int
    column: str
    value: str
    reason: str

    def __str__(self) -> str:
        place = name_place(self.file, self.row)
        return f"{place}, column {self.column!r}: {self.value!r} {self.reason}"


@dataclass(frozen=True)
class Table:
    """A file, or a piece of one. A reader yields at least one piece, even of no rows."""

    path: Path
    columns: pl.DataFrame
    """Text columns under the names that were asked for. A null is an empty text."""
    rows: pl.Series
    """The number that a spreadsheet or an editor shows beside each; in Parquet, counted from 1."""
    altered: frozenset[str] = frozenset()
    """Columns whose type may have changed what was typed: a date, or a number too long for it."""
    headed: bool = True
    """False if only the records say which columns there are, so that no registry may tell."""
    versions: pl.Series | None = None
    """If the format says which of a record's copies stands: the one that sorts last here."""
    rejected: Sequence[Rejection] = ()
    """Values that the reader itself could not use."""
    unlinked: int = 0
    """How many of those are whole records that a linkage file lacks."""

    @property
    def name(self) -> str:
        """The path as text. A name that is not valid Unicode gets question marks."""
        return str(self.path).encode(errors="replace").decode()


@dataclass(frozen=True)
class Wanted:
    """The columns to read from a file. Headers match whatever their case and spacing."""

    path: Path
    required: Sequence[str]
    optional: Sequence[str] = ()
    first_as: str = ""
    """Also read the first column, under this name, unless a wanted column has it."""
    everything: bool = False
    """Also read every other column, under its `column_key`."""
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """By `column_key`, the column to read where a wanted one is absent."""
    encoding: str | None = None
    sheet: str | None = None
    on_read: Callable[[int], None] = lambda position: None
    """Is told about how many of the file's bytes have been read."""

    @property
    def named(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)

    def key_in(self, keys: Container[str], name: str) -> str | None:
        """Return the one of `keys` under which the column `name` is found."""
        key = column_key(name)
        return next((own for own in (key, self.stand_ins.get(key, key)) if own in keys), None)

    def count_in(self, header: Iterable[str]) -> tuple[int, int]:
        """Return how many of the required and of the optional columns `header` has."""
        keys = set(map(column_key, header))
        required, optional = (
            sum(self.key_in(keys, name) is not None for name in names)
            for names in (self.required, self.optional)
        )
        return required, optional

    def locate(self, header: Sequence[str]) -> dict[str, int]:
        """Return the position of each wanted column that `header` has."""
        limit_columns(self.path, sum(map(bool, header)))
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(header):
            positions.setdefault(column_key(name), []).append(position)
        found = {self.first_as: 0} if self.first_as else {}
        for name in self.named:
            key = self.key_in(positions, name)
            if len(own := [] if key is None else positions[key]) > 1:
                raise EpsiloError(f"{self.path}: Two columns are named {name!r}. Rename one.")
            if own:
                found[name] = own[0]
            elif name in self.required:
                raise EpsiloError(
                    f"{self.path}: No column is named {name!r}. {suggest(name, header)} "
                    "Rename the column, or give its name in a mapping file."
                )
        taken = {"", *map(column_key, self.named)}
        for key, own in positions.items() if self.everything else ():
            if key not in taken and len(own) > 1:
                self.pass_over(header[own[0]], "several columns have this name")
            elif key not in taken:
                found[key] = own[0]
        return found

    def pass_over(self, column: str, cause: str) -> None:
        _logger.warning(f"{self.path}: Column {column!r} is left out, because {cause}.")


def limit_columns(path: Path, count: int) -> None:
    if count > MAX_COLUMNS:
        raise EpsiloError(f"{path}: Over {MAX_COLUMNS:,} columns. Export only those in use.")


def limit_fields(table: Table) -> Table:
    for column in table.columns:
        if len(long := table.rows.filter(column.str.len_chars() > MAX_FIELD)):
            raise EpsiloError(
                f"{name_place(table.path, long[0])}, column {column.name!r}: This value has over "
                f"{MAX_FIELD:,} characters. Shorten or remove it."
            )
    return table


def split_by_size[T](rows: Iterable[T], measure: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield lists of about `PIECE_SIZE`, and always at least one."""
    piece, size = [], 0
    for row in rows:
        if size >= PIECE_SIZE:
            yield piece
            piece, size = [], 0
        piece.append(row)
        size += measure(row)
    yield piece


def measure_values(values: Iterable[str], cells: int) -> int:
    return sum(map(len, values)) + _CELL_SIZE * cells


def tabulate(wanted: Wanted, records: Iterable[tuple[int, dict[str, str]]]) -> Iterator[Table]:
    """Make tables of numbered records that each name their own values, by `column_key`."""
    seen: set[str] = set()
    units: set[str | None] = {None}
    by_patient = _PATIENT in map(column_key, wanted.named)

    def measure(record: tuple[int, dict[str, str]]) -> int:
        seen.update(record[1])
        units.add(wanted.key_in(record[1], _PATIENT) if by_patient else None)
        if len(units) > 2:
            raise EpsiloError(
                f"{name_place(wanted.path, record[0])}: Only some records have 'patient_id', so "
                "one patient could have two names. Give every record the same identifier."
            )
        limit_columns(wanted.path, len(seen))
        return measure_values(record[1].values(), len(seen))

    for piece in split_by_size(records, measure):
        names = [n for n in wanted.named if n in wanted.required or wanted.key_in(seen, n)]
        columns = [pl.Series(name, _pick(wanted, name, piece), pl.String) for name in names]
        for key in sorted(seen - {"", *map(column_key, wanted.named)}) if wanted.everything else ():
            columns.append(pl.Series(key, [values.get(key, "") for _, values in piece], pl.String))
        rows = pl.Series([row for row, _ in piece], dtype=pl.Int64)
        yield Table(wanted.path, pl.DataFrame(columns), rows, headed=False)
    for name in wanted.required:
        if seen and wanted.key_in(seen, name) is None:
            _logger.warning(f"{wanted.path}: No record has a value named {name!r}.")


def _pick(wanted: Wanted, name: str, records: list[tuple[int, dict[str, str]]]) -> list[str]:
    """Each record decides for itself whether a stand-in is read."""
    stand_in = wanted.stand_ins.get(key := column_key(name), key)
    return [values.get(key, values.get(stand_in, "")) for _, values in records]

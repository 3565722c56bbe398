"""Reads named columns of a CSV or Parquet file as text, so that no value is reinterpreted."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from .errors import EpsiloError, suggest

MAX_FIELD = 10_000_000
"""Characters in one CSV field. The longest real reports have about 100,000."""

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_ROWS_AT_ONCE = 50_000

csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))


@dataclass(frozen=True)
class Table:
    path: Path
    columns: pl.DataFrame
    """Text columns under the names that were asked for. A null is an empty text."""
    rows: pl.Series
    """The number that a spreadsheet shows beside each row; in Parquet, counted from 1."""
    rounded: frozenset[str] = frozenset()
    """Columns of floating-point numbers too large to be exact."""


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    first_as: str = "",
    everything: bool = False,
) -> Table:
    """Read the `required` columns, and those of `optional` that the file has.

    Headers match whatever their case and spacing. With `first_as`, the first column is read too,
    under that name, unless a wanted column has it. With `everything`, so is every other, under
    its `column_key`.
    """
    wanted = _Wanted(path, required, optional, first_as, everything)
    try:
        match path.suffix.lower():
            case ".parquet" | ".pq":
                return _read_parquet(wanted)
            case ".csv" | ".tsv" | ".txt":
                return _read_csv(wanted)
    except OSError as error:
        raise EpsiloError(f"{path}: {error.strerror or error}. Check the path.") from None
    raise EpsiloError(f"{path}: Give a file whose name ends in .csv, .tsv or .parquet.")


@dataclass(frozen=True)
class _Wanted:
    path: Path
    required: Sequence[str]
    optional: Sequence[str]
    first_as: str
    everything: bool

    def count_in(self, header: Sequence[str]) -> int:
        return len(
            {column_key(name) for name in self.required} & {column_key(name) for name in header}
        )

    def locate(self, header: Sequence[str]) -> dict[str, int]:
        """Return the position of each wanted column that `header` has."""
        found = {self.first_as: 0} if self.first_as else {}
        named = (*self.required, *self.optional)
        others = [column_key(name) for name in header if self.everything and name.strip()]
        for name in (*named, *(key for key in others if key not in map(column_key, named))):
            positions = [
                i for i, given in enumerate(header) if column_key(given) == column_key(name)
            ]
            if len(positions) > 1:
                raise EpsiloError(f"{self.path}: Two columns are named {name!r}. Rename one.")
            if positions:
                found[name] = positions[0]
            elif name in self.required:
                raise EpsiloError(
                    f"{self.path}: No column is named {name!r}. {suggest(name, header)} "
                    "Rename the column, or the name that asks for it."
                )
        return found


def column_key(header: str) -> str:
    """Return what is left of a header without its case and spacing."""
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def _read_parquet(wanted: _Wanted) -> Table:
    # An open file, because polars would take a path for a pattern or an address.
    with wanted.path.open("rb") as file:
        try:
            header = list(pl.read_parquet_schema(file))
            found = wanted.locate(header)
            file.seek(0)
            stored = pl.read_parquet(file, columns=sorted({header[i] for i in found.values()}))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
            raise EpsiloError(
                f"{wanted.path}: Not a whole Parquet file. Export it again."
            ) from None
    columns = {name: _as_text(wanted.path, stored[header[i]]) for name, i in found.items()}
    rows = pl.int_range(1, len(stored) + 1, eager=True)
    rounded = frozenset(name for name, i in found.items() if _is_rounded(stored[header[i]]))
    return Table(wanted.path, pl.DataFrame(columns), rows, rounded)


def _is_rounded(column: pl.Series) -> bool:
    exact = 2**53 if column.dtype == pl.Float64 else 2**24
    return column.dtype.is_float() and (column.fill_nan(None).abs() >= exact).any()


def _as_text(path: Path, column: pl.Series) -> pl.Series:
    if column.dtype.is_float():
        column = column.fill_nan(None)
    try:
        return column.cast(pl.String).fill_null("")
    except pl.exceptions.PolarsError:
        raise EpsiloError(
            f"{path}: Column {column.name!r} holds {column.dtype}. Export it as text."
        ) from None


def _read_csv(wanted: _Wanted) -> Table:
    try:
        with wanted.path.open(encoding="utf-8-sig", newline="") as file:
            top = list(itertools.islice(file, _LINES_ABOVE_HEADER))
            header = _find_header(wanted, top)
            found = wanted.locate(header.names)
            rows = _read_rows(wanted.path, itertools.chain(top[header.last_line :], file), header)
            kept = ([number, *(row[i] for i in found.values())] for number, row in rows)
            schema = {"": pl.Int64} | dict.fromkeys(found, pl.String)
            pieces = [pl.DataFrame(schema=schema)]
            while piece := list(itertools.islice(kept, _ROWS_AT_ONCE)):
                pieces.append(pl.DataFrame(piece, schema=schema, orient="row"))
    except UnicodeDecodeError:
        raise EpsiloError(f'{wanted.path}: Not UTF-8 text. Save it as "CSV UTF-8".') from None
    frame = pl.concat(pieces)
    return Table(wanted.path, frame.drop(""), frame[""])


@dataclass(frozen=True)
class _Header:
    names: list[str]
    delimiter: str
    row: int
    last_line: int
    """Later than `row` if a name, or a title above it, holds a line break."""


def _find_header(wanted: _Wanted, top: Sequence[str]) -> _Header:
    """Return the first row, split by any delimiter, that has the most wanted columns."""
    readings = []
    for delimiter in _DELIMITERS:
        lines = (line[:100_000] for line in top)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        readings += [
            _Header(names, delimiter, row, reader.line_num)
            for row, names in enumerate(reader, 1)
            if any(map(str.strip, names))
        ]
    if not readings:
        raise EpsiloError(f"{wanted.path}: The file is empty. It needs a header and rows.")
    return max(readings, key=lambda r: (wanted.count_in(r.names), -r.row, len(r.names)))


def _read_rows(
    path: Path, lines: Iterator[str], header: _Header
) -> Iterator[tuple[int, list[str]]]:
    names, delimiter, number = header.names, header.delimiter, header.row
    width = max(i for i, name in enumerate(names, 1) if name.strip())
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(reader, header.row + 1):
            # Files joined end to end repeat their header, and with it any byte-order mark.
            if not any(map(str.strip, row)) or [row[0].strip('\ufeff"'), *row[1:]] == names:
                continue
            # A row of another width may have its values under the wrong names.
            if len(row) < width or any(map(str.strip, row[len(names) :])):
                raise EpsiloError(
                    f"{path}, row {number}: {len(row)} values where the header has {width}. "
                    f"Complete or remove the row, and quote any text that holds {delimiter!r} "
                    "or a line break."
                )
            yield number, row
    except csv.Error as error:
        raise EpsiloError(
            f"{path}, row {number + 1}: {error}. Close each quoted text, double the quotes "
            f"inside it, and keep it under {MAX_FIELD:,} characters."
        ) from None

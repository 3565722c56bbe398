"""Reads CSV and its kin. Where a value may be under the wrong name, the file is refused."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .errors import EpsiloError
from .files import open_text
from .grids import ROWS_ABOVE_HEADER, Header, Row, cut_grid, is_blank, refuse_empty
from .pieces import MAX_FIELD, Table, Wanted

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 200_000  # characters

csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))


def read_delimited(wanted: Wanted) -> Iterator[Table]:
    with open_text(wanted.path, wanted.encoding, wanted.on_read) as file:
        top = list(itertools.islice(file, ROWS_ABOVE_HEADER))
        header, delimiter, last_line = _find_header(wanted, top)
        found = wanted.locate(header.names)
        lines = itertools.chain(top[last_line:], file)
        yield from cut_grid(wanted, found, _read_rows(wanted.path, lines, header, delimiter))


def _find_header(wanted: Wanted, top: Sequence[str]) -> tuple[Header, str, int]:
    """Return it with its delimiter and its last line, since a name or a title may span several."""
    readings = []
    for delimiter in _DELIMITERS:
        lines = (line[:_LONGEST_HEADER].lstrip("\ufeff") for line in top)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        readings += [
            (Header(names, row), delimiter, reader.line_num)
            for row, names in enumerate(reader, 1)
            if not is_blank(names)
        ]
    if not readings:
        raise refuse_empty(wanted)
    return max(readings, key=lambda reading: reading[0].rank(wanted))


def _read_rows(path: Path, lines: Iterable[str], header: Header, delimiter: str) -> Iterator[Row]:
    names, number = header.names, header.row
    width = max(i for i, name in enumerate(names, 1) if name.strip())
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(reader, header.row + 1):
            if is_blank(row) or header.is_repeated(row):
                continue
            if len(row) != width and (len(row) < width or not is_blank(row[len(names) :])):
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

"""Reads CSV and its kin. Where a value may be under the wrong name, the file is refused."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv as arrow_csv

from . import pieces
from .errors import EpsiloError
from .files import open_text
from .grids import ROWS_ABOVE_HEADER, Header, Row, cut_grid, is_blank, refuse_empty
from .names import IGNORED
from .pieces import MAX_FIELD, Table, Wanted

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = _LONGEST_REPORT = 200_000  # characters

csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))


def read_delimited(wanted: Wanted) -> Iterator[Table]:
    with open_text(wanted.path, wanted.encoding, wanted.on_read) as file:
        top = list(itertools.islice(file, ROWS_ABOVE_HEADER))
        header, delimiter, last_line = _find_header(wanted, top)
        found = wanted.locate(header.names)
        block, last_row = _read_block(file, "".join(top[last_line:])), header.row
        while (cells := _parse_regular(block, header, delimiter)) is not None:
            rows = pl.int_range(last_row + 1, (last_row := last_row + len(cells)) + 1, eager=True)
            columns = {name: cells.to_series(position) for name, position in found.items()}
            yield Table(wanted.path, pl.DataFrame(columns), rows)
            block = _read_block(file)
        lines = itertools.chain(io.StringIO(block, newline=""), file)
        rest = _read_rows(wanted.path, lines, header, delimiter, last_row)
        yield from cut_grid(wanted, found, rest)


def _read_block(file: TextIO, start: str = "") -> str:
    """Return whole lines, which end outside quotes unless a quote is astray."""
    lines = [start, file.read(pieces.PIECE_SIZE // 4), file.readline()]
    quotes, extra = sum(line.count('"') for line in lines), 0
    while quotes % 2 and extra < _LONGEST_REPORT and (line := file.readline()):
        lines.append(line)
        quotes, extra = quotes + line.count('"'), extra + len(line)
    return "".join(lines)


def _parse_regular(block: str, header: Header, delimiter: str) -> pl.DataFrame | None:
    """Return the rows if they are as a program writes them, with nothing to skip or to refuse.

    Arrow is several times faster than `csv`, but it forgives stray quotes and counts no rows.
    """
    names, content = [str(number) for number in range(len(header.names))], block.encode()
    if not block or block[0] == "\ufeff" or not _is_plainly_quoted(content, delimiter):
        return None
    try:
        parsed = arrow_csv.read_csv(
            pa.py_buffer(content),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=names
            ),
            arrow_csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    cells = pl.DataFrame(parsed)
    firsts = cells.to_series().str.strip_chars('\ufeff"')
    # These are the rows that the careful parser might skip or refuse, and a few more.
    named = firsts.str.replace_all(IGNORED, "").str.to_lowercase().is_in(header.keys)
    crowded = pl.all().str.count_matches(delimiter, literal=True) >= len(names) - 1
    crowded &= ~pl.all().str.contains(f"{delimiter} ", literal=True)
    blank = ~firsts.str.contains(r"[^\s\x1c-\x1f]")
    doubtful = cells.filter(pl.any_horizontal(blank | named, crowded))
    rows = map(list, doubtful.iter_rows())
    return (
        None if any(header.skips(r) or _find_fault(r, header, delimiter) for r in rows) else cells
    )


def _find_fault(cells: list[str], header: Header, delimiter: str) -> str | None:
    """Return why the row could put one patient's values under another, and the remedy."""
    spanning = [cell for cell in cells if "\n" in cell or "\r" in cell]
    if len(cells) > 1 and spanning and not any(f"{delimiter} " in cell for cell in spanning):
        lines = [own for own in delimiter.join(cells).splitlines() if own.strip(f"{delimiter} ")]
        least = 3 if len(cells) == 2 else 2  # one separator in one line shows too little
        if len(lines) >= least and all(line.count(delimiter) == len(cells) - 1 for line in lines):
            return (
                "A quoted text holds what look like further rows. If they are, remove its opening "
                "quote. If it is one text, export the table as .xlsx or .parquet"
            )
    return header.find_fault(cells)


def _is_plainly_quoted(content: bytes, delimiter: str) -> bool:
    """Whether quotes only enclose whole values or are doubled, and no space precedes a value."""
    text = np.frombuffer(b"".join([b"\n", content, b"\n"]), np.uint8)
    ends = (text == ord(delimiter)) | (text == ord("\n")) | (text == ord("\r"))
    quotes = np.flatnonzero(text == ord('"'))
    outside = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
    spaced = np.flatnonzero(ends[:-1] & (text[1:] == ord(" ")))
    return bool(
        len(quotes) % 2 == 0
        and (ends[outside] | (text[outside] == ord('"'))).all()
        and (np.searchsorted(quotes, spaced) % 2).all()
    )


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


def _read_rows(
    path: Path, lines: Iterable[str], header: Header, delimiter: str, last_row: int
) -> Iterator[Row]:
    names, number = header.names, last_row
    width = max(i for i, name in enumerate(names, 1) if name.strip())
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(reader, last_row + 1):
            if header.skips(row):
                continue
            if len(row) != width and (len(row) < width or not is_blank(row[len(names) :])):
                raise EpsiloError(
                    f"{path}, row {number}: {len(row)} values where the header has {width}. "
                    f"Complete or remove the row, and quote any text that holds {delimiter!r} "
                    "or a line break."
                )
            if fault := _find_fault(row, header, delimiter):
                raise EpsiloError(f"{path}, row {number}: {fault}.")
            yield number, row
    except csv.Error as error:
        raise EpsiloError(
            f"{path}, row {number + 1}: {error}. Close each quoted text, double the quotes "
            f"inside it, and keep it under {MAX_FIELD:,} characters."
        ) from None

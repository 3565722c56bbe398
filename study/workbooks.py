"""Excel workbooks: read with each cell as the spreadsheet shows it, and written with no formula."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime, time
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from .errors import EpsiloError, suggest
from .files import limit_expansion, open_stored
from .grids import ROWS_ABOVE_HEADER, Header, Row, cut_grid, is_blank, refuse_empty
from .pieces import Table, Wanted

MAX_ROWS = 2**20
"""Excel's own limit."""

_LONGEST_CELL = 32_767  # characters
_EXACT = 1e15  # Excel keeps 15 digits
# Excel stores a character that XML cannot hold as `_x001B_`.
_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f]|005F|FFF[EF])_")
_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def read_workbook(wanted: Wanted) -> Iterator[Table]:
    with open_stored(wanted.path) as file, _explained(wanted.path), _load(wanted, file) as book:
        sheet, header = _find_table(wanted, book.worksheets)
        found, altered = wanted.locate(header.names), set()

        def read_rows() -> Iterator[Row]:
            cells = sheet.iter_rows(min_row=header.row + 1, max_col=len(header.names))
            for number, row in enumerate(cells, header.row + 1):
                if number > MAX_ROWS:
                    raise ValueError
                shown = [_show(cell) for cell in row]
                if not header.skips(shown):
                    if fault := header.find_fault(shown):
                        raise EpsiloError(f"{wanted.path}, row {number}: {fault}.")
                    altered.update(name for name, i in found.items() if _is_altered(row[i].value))
                    yield number, shown

        for table in cut_grid(wanted, found, read_rows()):
            wanted.on_read(file.tell())
            yield replace(table, altered=frozenset(altered))


def _load(wanted: Wanted, file: BinaryIO) -> closing[Any]:
    from openpyxl import load_workbook  # it is slow to import

    parts = zipfile.ZipFile(file).infolist()
    limit_expansion(wanted.path, wanted.path.stat().st_size, sum(p.file_size for p in parts))
    # It warns of styles and extensions that it would lose on saving, and nothing is saved.
    warnings.filterwarnings("ignore", module="openpyxl")
    return closing(load_workbook(file, read_only=True, data_only=True, keep_links=False))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except EpsiloError:
        raise
    except Exception:  # the zip and XML parsers and openpyxl share no error type
        raise EpsiloError(
            f"{path}: Not a whole Excel workbook. Save it again as .xlsx, with no password."
        ) from None


def _find_table(wanted: Wanted, sheets: list[Any]) -> tuple[Any, Header]:
    if wanted.sheet is not None:
        titles = [sheet.title for sheet in sheets]
        sheets = [sheet for sheet in sheets if sheet.title.lower() == wanted.sheet.lower()]
        if not sheets:
            raise EpsiloError(
                f"{wanted.path}: No sheet is named {wanted.sheet!r}. "
                f"{suggest(wanted.sheet, titles)}"
            )
    tables = [(sheet, header) for sheet in sheets if (header := _find_header(wanted, sheet))]
    if not tables:
        raise refuse_empty(wanted)
    most = max(wanted.count_in(header.names)[0] for _, header in tables)
    best = [table for table in tables if wanted.count_in(table[1].names)[0] == most]
    if len(best) > 1 and most == len(wanted.required):
        first, second = (sheet.title for sheet, _ in best[:2])
        raise EpsiloError(
            f"{wanted.path}: Sheets {first!r} and {second!r} both have the columns. Save one "
            f'alone, or name it in a mapping file, like sheet = "{first}".'
        )
    return best[0]


def _find_header(wanted: Wanted, sheet: Any) -> Header | None:
    sheet.reset_dimensions()  # some programs state too few rows
    top = enumerate(itertools.islice(sheet.iter_rows(), ROWS_ABOVE_HEADER), 1)
    headers = [Header([_show(cell) for cell in cells], row) for row, cells in top]
    for header in headers:
        while header.names and not header.names[-1]:  # cells that only have a format
            header.names.pop()
    filled = (header for header in headers if not is_blank(header.names))
    return max(filled, key=lambda header: header.rank(wanted), default=None)


def _show(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case int() | float() if not isinstance(value, bool) and value % 1 == 0:
            # A format of zeros is how a spreadsheet keeps those of an identifier.
            padded = re.fullmatch("0+", cell.number_format or "")
            return str(int(value)).zfill(len(padded[0]) if padded else 0)
    return str(value)


def _is_altered(value: object) -> bool:
    return isinstance(value, datetime) or (isinstance(value, int | float) and value >= _EXACT)


def write_workbook(table: pl.DataFrame, file: BinaryIO, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def escape(text: str) -> str:
        return _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)

    def make_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, escape(value))
        cell.data_type, cell.number_format = "s", "@"  # text, and still text after an edit
        return cell

    texts = (text for column in table.select(pl.col(pl.String)) for text in column.drop_nulls())
    if len(table) >= MAX_ROWS or any(len(escape(text)) > _LONGEST_CELL for text in texts):
        raise EpsiloError(
            f"{path}: Excel holds {MAX_ROWS:,} rows, and {_LONGEST_CELL:,} characters in a cell. "
            "This table has more. Write .csv or .parquet."
        )
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in itertools.chain([table.columns], table.iter_rows()):
        sheet.append([make_cell(value) for value in row])
    book.save(file)

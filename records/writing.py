"""Writes tables, in which no text can be taken for a formula."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl
import polars.selectors as cs

from ..study.errors import EpsiloError
from ..study.workbooks import write_workbook
from .drafts import replacing

_FORMULA = r"(?s)^\s*[=+\-@]."
_NUMBER = r"^[+-]?\d+(\.\d+)?$"


def require_table_name(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise EpsiloError(f"{path}: Give a name that ends in .csv, .tsv, .parquet or .xlsx.")


def write_table(pieces: Iterable[pl.DataFrame], path: Path) -> None:
    """Write `pieces` as one CSV, TSV, Parquet or Excel file, according to its name."""
    require_table_name(path)
    with replacing(path) as draft, draft.open("wb") as file:
        match path.suffix.lower():
            case ".parquet":
                _write_parquet((piece.to_arrow() for piece in pieces), file)
            case ".xlsx":
                write_workbook(pl.concat(pieces), file, path)
            case suffix:
                separator = "\t" if suffix == ".tsv" else ","
                for number, piece in enumerate(pieces):
                    _disarm(piece).write_csv(file, include_header=number == 0, separator=separator)


def _write_parquet(pieces: Iterator[Any], file: BinaryIO) -> None:
    from pyarrow.parquet import ParquetWriter

    first = next(pieces)
    with ParquetWriter(file, first.schema, compression="zstd") as writer:
        for piece in itertools.chain([first], pieces):
            writer.write_table(piece)


def _disarm(table: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before any text that a spreadsheet would run."""
    table = table.with_columns((cs.categorical() | cs.enum()).cast(pl.String))
    text = pl.col(pl.String)
    armed = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    table = table.with_columns(pl.when(armed).then("'" + text).otherwise(text).name.keep())
    return table.rename(lambda name: f"'{name}" if re.match(_FORMULA, name) else name)

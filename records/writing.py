"""Writes files so that nothing is lost, half written or taken for a formula."""

import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import polars as pl
import polars.selectors as cs

from ..study.errors import EpsiloError
from ..study.workbooks import write_workbook

_FORMULA = r"(?s)^\s*[=+\-@]."
_NUMBER = r"^[+-]?\d+(\.\d+)?$"


def require_unused(path: Path) -> None:
    """Refuse a path that holds anything."""
    with _explained(path):
        if any(path.iterdir()) if path.is_dir() else path.exists():
            raise EpsiloError(f"{path}: This already exists. Move it, or choose another name.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder, which becomes `path` once it is whole."""
    path = path.absolute()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")) if draft.is_dir() else [draft]:
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
            if draft.is_dir() and path.is_dir():
                path.rmdir()  # Windows renames onto no folder, and this fails if it holds anything
            draft.replace(path)
            _sync_names(path.parent)
        finally:
            if draft.is_dir():
                shutil.rmtree(draft)
            draft.unlink(missing_ok=True)


def _sync_names(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and journals its names
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder in which to gather files. Whatever is left of it is deleted."""
    with _explained(parent):
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=parent) as folder:
            yield Path(folder)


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


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EpsiloError(
            f"{path}: Cannot write here: {error.strerror or error}. Check the path and the disk."
        ) from None

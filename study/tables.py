"""Reads named columns of a table as text, so that no value is reinterpreted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from .delimited import read_delimited
from .errors import EpsiloError
from .files import format_suffix
from .json_lines import read_json_lines
from .parquet import read_parquet
from .pieces import Table, Wanted, limit_fields
from .workbooks import read_workbook

Reader = Callable[[Wanted], Iterator[Table]]

READERS: Mapping[str, Reader] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm"], read_workbook),
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
}


def choose_reader(path: Path, readers: Mapping[str, Reader] = READERS) -> Reader:
    if (reader := readers.get(format_suffix(path))) is None:
        raise EpsiloError(f"{path}: Give a file whose name ends in one of {', '.join(readers)}.")
    return reader


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), *, first_as: str = ""
) -> Table:
    """Read the `required` columns of a small table, and those of `optional` that it has."""
    return read_whole(Wanted(path, required, optional, first_as))


def read_whole(wanted: Wanted) -> Table:
    pieces = [limit_fields(piece) for piece in choose_reader(wanted.path)(wanted)]
    return replace(
        pieces[-1],
        columns=pl.concat([piece.columns for piece in pieces], how="diagonal").fill_null(""),
        rows=pl.concat([piece.rows for piece in pieces]),
        altered=frozenset().union(*(piece.altered for piece in pieces)),
    )

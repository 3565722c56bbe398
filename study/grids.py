"""Finds the table in rows of cells, as a CSV file or a worksheet has them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from .errors import EpsiloError
from .names import column_key
from .pieces import Table, Wanted, measure_values, split_by_size

ROWS_ABOVE_HEADER = 20

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Header:
    names: list[str]
    row: int

    def rank(self, wanted: Wanted) -> tuple[tuple[int, int], int, int]:
        """The best header is the first row that has the most wanted columns."""
        return wanted.count_in(self.names), -self.row, len(self.names)

    def skips(self, cells: list[str]) -> bool:
        return is_blank(cells) or _unmark(cells) == self.names

    def find_fault(self, cells: list[str]) -> str | None:
        """A further table, with its columns in another order, would be read under these names."""
        if column_key((cells := _unmark(cells))[0]) in self.keys:
            keys = list(map(column_key, cells))
            if keys != self.keys and sorted(keys) == sorted(self.keys):
                return "This header has the columns in another order. Give each table its own file"
        return None

    @cached_property
    def keys(self) -> list[str]:
        return list(map(column_key, self.names))


def _unmark(cells: list[str]) -> list[str]:
    """Files joined end to end repeat their header, and with it any byte-order mark."""
    return [cells[0].strip('\ufeff"'), *cells[1:]]


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def refuse_empty(wanted: Wanted) -> EpsiloError:
    return EpsiloError(f"{wanted.path}: The file is empty. It needs a header and rows.")


def cut_grid(wanted: Wanted, found: dict[str, int], rows: Iterable[Row]) -> Iterator[Table]:
    """Return the columns at the positions in `found`. Every row must reach the last of them."""
    for piece in split_by_size(rows, lambda row: measure_values(row[1], len(row[1]))):
        columns = [
            pl.Series(name, [cells[position] for _, cells in piece], pl.String)
            for name, position in found.items()
        ]
        numbers = pl.Series([number for number, _ in piece], dtype=pl.Int64)
        yield Table(wanted.path, pl.DataFrame(columns), numbers)

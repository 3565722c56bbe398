"""Reads Parquet a piece at a time, and turns its values into text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from .errors import EpsiloError
from .files import limit_expansion, open_stored
from .pieces import Table, Wanted, split_by_size

# A value that is stored once may stand in every row, so the size is checked as rows are decoded.
_ROWS_AT_ONCE = 256
_ANY_EXPANSION = 1_000_000_000  # bytes


def read_parquet(
    wanted: Wanted, decode: Callable[[pl.DataFrame], pl.DataFrame] = lambda stored: stored
) -> Iterator[Table]:
    """`decode` changes the stored columns before they become text, but not their names."""
    with _open(wanted.path) as file:
        whole, total, first = file.schema_arrow, max(1, file.metadata.num_rows), 1
        header = whole.names
        found = {name: header[i] for name, i in wanted.locate(header).items()}
        names = list(dict.fromkeys(found.values()))
        schema = pa.schema([whole.field(name) for name in names])
        for batches in split_by_size(_read_batches(wanted.path, file, names), _measure):
            stored = decode(pl.DataFrame(pa.Table.from_batches(batches, schema)))
            texts = {name: _as_text(wanted, name, stored[own]) for name, own in found.items()}
            found = {name: own for name, own in found.items() if texts[name] is not None}
            rows = pl.int_range(first, first := first + len(stored), eager=True)
            altered = frozenset(name for name, own in found.items() if _is_rounded(stored[own]))
            wanted.on_read(wanted.path.stat().st_size * (first - 1) // total)
            yield Table(wanted.path, pl.DataFrame({n: texts[n] for n in found}), rows, altered)


def read_schema(path: Path) -> pa.Schema:
    with _open(path) as file:
        return file.schema_arrow


@contextmanager
def _open(path: Path) -> Iterator[pq.ParquetFile]:
    # An open file, because Arrow would take some paths for addresses.
    with open_stored(path) as stored:
        try:
            yield pq.ParquetFile(
                stored, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
        except pa.ArrowException, OSError, ValueError, pl.exceptions.PolarsError:
            raise EpsiloError(f"{path}: Not a whole Parquet file. Export it again.") from None


def _read_batches(path: Path, file: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    packed, unpacked = path.stat().st_size, 0
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    limit_expansion(path, packed, sum(g.total_byte_size for g in groups), free=_ANY_EXPANSION)
    for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
        unpacked += _measure(batch)
        limit_expansion(path, packed, unpacked, free=_ANY_EXPANSION)
        batch.validate(full=True)  # Polars trusts that text is UTF-8
        yield batch


def _measure(batch: pa.RecordBatch) -> int:
    return batch.get_total_buffer_size() + batch.num_rows


def _is_rounded(column: pl.Series) -> bool:
    exact = 2**53 if column.dtype == pl.Float64 else 2**24
    return column.dtype.is_float() and (column.fill_nan(None).abs() >= exact).any()


def _as_text(wanted: Wanted, name: str, column: pl.Series) -> pl.Series | None:
    """Only its type leaves a column out, since one patient's value must not."""
    if column.dtype.is_nested() or column.dtype == pl.Duration:
        if name in wanted.named:
            raise EpsiloError(
                f"{wanted.path}: Column {column.name!r} holds {column.dtype}. Export it as text."
            )
        return wanted.pass_over(column.name, f"it holds {column.dtype}")
    if column.dtype.is_float():
        column = column.fill_nan(None)
    try:
        return column.cast(pl.String).fill_null("").rechunk()
    except pl.exceptions.PolarsError, pl.exceptions.PanicException:
        raise EpsiloError(
            f"{wanted.path}: Column {column.name!r} holds {column.dtype} that does not read as "
            "text. Export it as text, or leave it out."
        ) from None

"""Reads ORNL's BARDI output. Its numbers come from private text, so they become words again."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pydantic import TypeAdapter

from ..study.errors import EpsiloError
from ..study.files import open_stored
from ..study.names import column_key
from ..study.parquet import read_parquet, read_schema
from ..study.pieces import Table, Wanted
from .masking import MASK

_TOKENS, _WORDS, _LABELS = "X", "id_to_token.json", "id_to_label.json"
_MAX_BYTES = 200_000_000
_MASKS = dict.fromkeys(["DATETOKEN", "PHONENUMTOKEN", "SPECIMENTOKEN"], MASK)
_NO_WORD = ("<pad>", "<unk>")


def read_any_parquet(wanted: Wanted) -> Iterator[Table]:
    """Read BARDI's output, known by its lists of numbers under `X`, or else a plain table."""
    path, schema = wanted.path, read_schema(wanted.path)
    keys = set(map(column_key, schema.names))
    if _TOKENS not in schema.names or not _holds_numbers(schema.types[schema.names.index(_TOKENS)]):
        return read_parquet(wanted)
    if not path.with_name(_WORDS).exists() and wanted.key_in(keys, "text"):
        return read_parquet(wanted)
    words = _load(path.with_name(_WORDS), dict[int, str])
    words = {n: None if w in _NO_WORD else _MASKS.get(w, w) for n, w in words.items()}
    labels = {}
    if path.with_name(_LABELS).exists():
        labels = _load(path.with_name(_LABELS), dict[str, dict[int, str]])

    def decode(stored: pl.DataFrame) -> pl.DataFrame:
        for column in stored:
            if column.name == _TOKENS:
                stored = stored.with_columns(_join_words(path, column, words))
            elif column.name in labels:
                named = _look_up(path, column, labels[column.name], _LABELS)
                stored = stored.with_columns(named.replace("None", ""))  # Python's, made text
        return stored

    return read_parquet(replace(wanted, stand_ins={**wanted.stand_ins, "text": "x"}), decode)


def is_part(path: Path) -> bool:
    return path.name in (_WORDS, _LABELS)


def _holds_numbers(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field") and pa.types.is_integer(kind.value_type)


def _load(path: Path, shape: Any) -> Any:
    with open_stored(path) as file:
        try:
            return TypeAdapter(shape).validate_python(json.loads(file.read(_MAX_BYTES)))
        except ValueError, RecursionError:
            raise EpsiloError(f"{path}: This is not as BARDI writes it. Copy it again.") from None


def _join_words(path: Path, numbers: pl.Series, words: dict[int, str | None]) -> pl.Series:
    numbers = numbers.cast(pl.List(pl.Int64))
    _look_up(path, numbers.explode(empty_as_null=False).unique(), words, _WORDS)
    spelled = pl.element().replace_strict(words, default=None, return_dtype=pl.String)
    return numbers.list.eval(spelled).list.join(" ")


def _look_up(path: Path, typed: pl.Series, names: dict[int, Any], listing: str) -> pl.Series:
    """Some versions store a label's number as text."""
    numbers = typed.cast(pl.Int64, strict=False)
    known = numbers.is_in(list(names)).fill_null(False)
    if len(unknown := typed.filter(typed.is_not_null() & ~known)):
        raise EpsiloError(
            f"{path}, column {typed.name!r}: {unknown[0]!r} is not in {listing}. Keep together "
            "the files of one run of BARDI."
        )
    return numbers.replace_strict(names, default=None, return_dtype=pl.String)

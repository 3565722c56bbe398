"""A registry's own description of its export. It stays at the registry."""

import io
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import BeforeValidator, Field, field_validator

from ..study.codes import recoder
from ..study.errors import EpsiloError
from ..study.files import name_place
from ..study.frozen import Frozen
from ..study.kinds import Column
from ..study.names import column_key
from ..study.tables import read_table
from ..study.tasks import Changes
from ..study.toml_files import read_toml
from ..study.validation import validate

_Joined = Annotated[
    tuple[Column, ...],
    Field(min_length=1, max_length=100),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class Mapping(Frozen):
    format: Literal[1] = 1
    encoding: str | None = None
    sheet: str | None = None
    columns: dict[Column, _Joined] = {}
    """For a study's column, the registry's own. Several are joined, a line each."""
    recode: dict[Column, Changes] = {}
    """For a study's column, codes of another edition and what each became."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError, ValueError:
            raise ValueError('Unknown encoding. Give one like "utf-8" or "cp1252"') from None
        return encoding

    @field_validator("columns", "recode")
    @classmethod
    def _check_names(cls, by_column: dict[str, Any]) -> dict[str, Any]:
        if len(set(map(column_key, by_column))) < len(by_column):
            raise ValueError("Two columns are the same but for case or spacing. Remove one")
        return by_column

    def own_names(self, column: str) -> tuple[str, ...]:
        mapped = (own for name, own in self.columns.items() if _same(name, column))
        return next(mapped, (column,))

    def make_column(self, column: str, stored: pl.DataFrame) -> pl.Series | None:
        """Return a study's column from the registry's own, or None if one of those is absent."""
        if not all(name in stored for name in self.own_names(column)):
            return None
        values, *more = (stored[name] for name in self.own_names(column))
        for other in more:
            values = (values + "\n" + other).str.strip_chars("\n")
        for name, changes in self.recode.items():
            if _same(name, column):
                recode = recoder(changes)
                values = values.replace({typed: recode(typed) for typed in values.unique()})
        return values.alias(column)


def _same(first: str, second: str) -> bool:
    return column_key(first) == column_key(second)


def load_mapping(path: str | Path) -> Mapping:
    """Return the mapping in a TOML file, with the recode tables that it points to."""
    given = read_toml(path := Path(path))
    if isinstance(recodes := given.get("recode"), dict):
        given["recode"] = {
            column: _read_changes(path.parent / own) if isinstance(own, str) else own
            for column, own in recodes.items()
        }
    return validate(Mapping, given, source=path)


def _read_changes(path: Path) -> dict[str, str]:
    table, changes = read_table(path, ["from", "to"]), {}
    for row, old, new in zip(table.rows, table.columns["from"], table.columns["to"], strict=True):
        if old.strip() and changes.setdefault(old, new) != new:
            raise EpsiloError(f"{name_place(path, row)}: {old!r} already has a new code. Keep one.")
    return changes

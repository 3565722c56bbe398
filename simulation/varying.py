"""Changes a study's keys, which are named with points: `training.rounds`."""

import copy
import json
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..study.errors import EpsiloError

Changes = Mapping[str, Any]


def read_variations(typed: Iterable[str]) -> dict[str, list[Any]]:
    """Read `KEY=A,B`. A value is TOML, or bare text, or `none` for the key's default."""
    variations: dict[str, list[Any]] = {}
    for variation in typed:
        key, _, listed = (part.strip() for part in variation.partition("="))
        values, begun = [], ""
        for piece in listed.split(","):
            begun += piece
            try:
                values.append(tomllib.loads(f"value = {begun.strip()}")["value"])
            except ValueError:
                if begun.lstrip().startswith(tuple("[{'\"")):
                    begun += ","
                    continue
                if word := begun.strip():
                    values.append(None if word == "none" else word)
            begun = ""
        if begun or not key or not values:
            raise EpsiloError(
                f"--vary: {variation!r:.80} is not like training.rounds=20,40. Give a key of the "
                "study, then = and its values, with any brackets and quotes closed."
            )
        if key in variations:
            raise EpsiloError(f"--vary: {key} is given twice. List all of its values once.")
        variations[key] = values
    return variations


def write_value(value: Any) -> str:
    """Return a value as `read_variations` reads it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_quote(k)} = {_quote(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_quote, value))}]"
    if isinstance(value, str):
        with suppress(EpsiloError):
            if read_variations([f"key={value}"]) == {"key": [value]}:
                return value
        return _quote(value)
    return str(value).lower()


def _quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else write_value(value)


def apply_changes(tables: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    """Return a copy of `tables` with the changes. A whole table is set before any of its keys."""
    changed = copy.deepcopy(dict(tables))
    for key in sorted(changes, key=lambda key: key.count(".")):
        *outer, last = key.split(".")
        table = changed
        for name in outer:
            if not isinstance(table := table.setdefault(name, {}), dict):
                raise EpsiloError(f"{key}: {name} is not a table, so it has no keys.")
        table[last] = copy.deepcopy(changes[key])
        if table[last] is None:
            del table[last]
    return changed

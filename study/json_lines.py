"""Reads JSON Lines: one object a line. Numbers stay as they are written."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from .errors import EpsiloError
from .files import open_text
from .names import column_key
from .pieces import Table, Wanted, tabulate

MAX_DEPTH = 20

# Objects become tuples of pairs, so that a repeated key is seen.
_DECODER = json.JSONDecoder(
    object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=lambda name: None
)


def read_json_lines(wanted: Wanted) -> Iterator[Table]:
    with open_text(wanted.path, wanted.encoding, wanted.on_read) as file:
        lines = ((n, line) for n, line in enumerate(file, 1) if line.strip("\ufeff \t\r\n"))
        records = ((number, _read_line(wanted, number, line)) for number, line in lines)
        if (first := next(records, None)) is None:
            raise EpsiloError(f"{wanted.path}: The file is empty. It needs an object on each line.")
        yield from tabulate(wanted, itertools.chain([first], records))


def _read_line(wanted: Wanted, number: int, line: str) -> dict[str, str]:
    try:
        if not isinstance(record := _DECODER.decode(line.lstrip("\ufeff")), tuple):
            raise ValueError("This is not an object")
        values: dict[str, str] = {}
        _flatten(record, "", values, depth=0)
        "".join([*values, *values.values()]).encode()
        return values
    except json.JSONDecodeError as error:
        cause = f"Not valid JSON at character {error.colno}: {error.msg.removesuffix(' at')}"
    except RecursionError:
        cause = f"This is nested over {MAX_DEPTH} deep"
    except UnicodeEncodeError:
        cause = "A \\u escape is half of a character"
    except ValueError as error:
        cause = str(error)
    raise EpsiloError(
        f"{wanted.path}, line {number}: {cause}. Write each record on one line, in no array, like "
        '{"patient_id": "007", "text": "..."}.'
    )


def _flatten(value: Any, name: str, values: dict[str, str], depth: int) -> None:
    """Name an inner value like `report.text`, and put a list's values on separate lines."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, tuple):
        keys = [column_key(key) for key, _ in value]
        if len(set(keys)) < len(keys):
            raise ValueError("Two keys of one object are the same but for case or spacing")
        for key, (_, inner) in zip(keys, value, strict=True):
            _flatten(inner, f"{name}.{key}" if name else key, values, depth + 1)
    elif isinstance(value, list):
        lines: dict[str, list[str]] = {}
        for inner in value:
            _flatten(inner, name, own := {}, depth + 1)
            for key, text in own.items():
                lines.setdefault(key, []).append(text)
        values |= {key: "\n".join(texts) for key, texts in lines.items()}
    else:
        values[name] = "" if value is None else value if isinstance(value, str) else str(value)

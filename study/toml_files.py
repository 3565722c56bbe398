"""Reads the TOML files that users write."""

import re
import tomllib
from pathlib import Path
from typing import Any

from .errors import EpsiloError
from .files import open_text

MAX_CHARACTERS = 1_000_000


def read_toml(path: Path) -> dict[str, Any]:
    with open_text(path, None) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise EpsiloError(f"{path}: This has over {MAX_CHARACTERS:,} characters. Is it the data?")
    lines = re.split(r"\r\n?|\n", text)
    try:
        return tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        # Quoting the line shows what an editor hides, such as a no-break space.
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = f" in {lines[int(place[1]) - 1][:80]!r}" if place else ""
        raise EpsiloError(
            f"{path}: Not valid TOML: {error}{line}. Write each line as key = value, with plain "
            'spaces, "straight quotes" around text, a point in decimals and / in paths.'
        ) from None

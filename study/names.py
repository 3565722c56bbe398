"""When two headers name the same column."""

import re
from functools import lru_cache

IGNORED = "[\\s_\u200b\ufeff*^-]+"
"""Spacing, with stars and carets: they mark footnotes, and Polars would take them for a pattern."""


@lru_cache(maxsize=10_000)
def column_key(header: str) -> str:
    """Return what is left of a header without its case and spacing."""
    return re.sub(IGNORED, "", header.casefold())

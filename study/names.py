"""When two headers name the same column."""

import re
from functools import lru_cache


@lru_cache(maxsize=10_000)
def column_key(header: str) -> str:
    """Return what is left of a header without its case and spacing.

    Stars and carets go too: they mark footnotes, and Polars would take such a name for a pattern.
    """
    return re.sub(r"[\s_\u200b\ufeff*^-]+", "", header.casefold())


def require_literal(column: str) -> str:
    """Refuse a name that Polars would take for a pattern, and so for any number of columns."""
    if column_key(column) == "*" or column_key(column).startswith("^"):
        raise ValueError("A column's name cannot be * or start with ^. Rename it in a mapping")
    return column

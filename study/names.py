"""When two headers name the same column."""

import re
from functools import lru_cache


@lru_cache(maxsize=10_000)
def column_key(header: str) -> str:
    """Return what is left of a header without its case and spacing.

    Stars and carets go too: they mark footnotes, and Polars would take such a name for a pattern.
    """
    return re.sub(r"[\s_\u200b\ufeff*^-]+", "", header.casefold())

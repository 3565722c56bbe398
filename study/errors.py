"""The error that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class EpsiloError(Exception):
    """A mistake in a file or an argument. Its message names the place and the remedy."""


def suggest(typed: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or lists the names."""
    names = list(known)
    if nearest := get_close_matches(typed, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    shown = ", ".join(repr(name[:40]) for name in names[:20])
    return f"The choices are {shown}{', ...' if len(names) > 20 else '.'}"

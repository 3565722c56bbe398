"""Gives each patient one spelling, because a patient split in two is exposed twice."""

import polars as pl

from ..study.errors import EpsiloError
from ..study.files import name_place

# What exports write where they have no identifier. `NA` may be a real one, and is left alone.
_NO_IDENTIFIER = ["", "#n/a", "#ref!", "#value!", "#name?", "n/a", "null", "nan"]
_NO_IDENTIFIER += ["\\n", "none", "unknown", "total", "subtotal", "grandtotal"]
_ROUNDED = r"^\d([.,]\d+)?e\+\d+$"


def normalise(typed: pl.Series) -> pl.Series:
    return (
        typed.str.normalize("NFKC")
        .str.replace_all(r"[\s\p{Cf}\p{Cc}]+", "")
        .str.strip_chars_start("'")  # a spreadsheet's mark for text
        .str.to_lowercase()
    )


def names_nobody(identifiers: pl.Series) -> pl.Series:
    return identifiers.is_in(_NO_IDENTIFIER)


def stems(identifiers: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return what a spreadsheet cannot change: a number without leading zeros, `.0` or commas.

    `1,000` may be 1000 or 1, so there are two readings. They are the same for most identifiers.
    """
    plain, ungrouped = trim_zeros(identifiers), trim_zeros(_ungroup(identifiers))
    return ungrouped, plain


def trim_zeros(identifiers: pl.Series) -> pl.Series:
    whole = identifiers.str.replace(r"^([0-9]+)[.,]0+$", "$1")
    return whole.str.replace(r"^0+(.)", "$1")


def _ungroup(identifiers: pl.Series) -> pl.Series:
    """Return numbers without their thousands separators, and anything else as it is."""
    grouped = identifiers.str.contains(r"^\d{1,3}([.,']\d{3})+$")
    return identifiers.str.replace_all(r"\D", "").zip_with(grouped, identifiers)


def refuse_changed(spellings: pl.DataFrame, column: str) -> None:
    """Refuse identifiers that a spreadsheet seems to have changed.

    `spellings` has each identifier once, with the file and the row where it first stands.
    """
    identifiers = spellings.to_series()
    for identifier, *place in spellings.filter(identifiers.str.contains(_ROUNDED)).rows():
        raise EpsiloError(
            f"{name_place(*place)}, column {column!r}: {identifier!r} is an identifier that a "
            "spreadsheet rounded. Export the column again as text."
        )
    for reading in stems(identifiers):
        if len(clashing := reading.filter(reading.is_duplicated())):
            (first, *here), (second, *there) = spellings.filter(reading == clashing[0])[:2].rows()
            raise EpsiloError(
                f"{name_place(*there)}, column {column!r}: {second!r} and {first!r} "
                f"({name_place(*here)}) may be one patient, changed by a spreadsheet. Give each "
                "patient one spelling."
            )

"""Gives each patient one spelling, because a patient split in two is exposed twice."""

import polars as pl

from ..study.errors import EpsiloError
from ..study.tables import Table

# What exports write where they have no identifier. `NA` may be a real one, and is left alone.
_NO_IDENTIFIER = ["", "#n/a", "n/a", "null", "nan"]


def normalise(typed: pl.Series) -> pl.Series:
    return (
        typed.str.normalize("NFKC")
        .str.replace_all(r"\p{Cf}", "")
        .str.replace_all(r"\s+", " ")
        .str.strip_chars()
        .str.strip_chars_start("' ")  # a spreadsheet's mark for text
        .str.to_lowercase()
    )


def names_nobody(identifiers: pl.Series) -> pl.Series:
    return identifiers.is_in(_NO_IDENTIFIER)


def stems(identifiers: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return what a spreadsheet cannot change: a number without leading zeros, `.0` or commas.

    `1,000` may be 1000 or 1, so there are two readings. They are the same for most identifiers.
    """
    plain, ungrouped = _trim(identifiers), _trim(_ungroup(identifiers))
    return ungrouped, plain


def _trim(identifiers: pl.Series) -> pl.Series:
    return identifiers.str.replace(r"^0*(\d+?)(?:[.,]0+)?$", "$1")


def _ungroup(identifiers: pl.Series) -> pl.Series:
    """Return numbers without their thousands separators, and anything else as it is."""
    grouped = identifiers.str.contains(r"^\d{1,3}([., ']\d{3})+$")
    return identifiers.str.replace_all(r"\D", "").zip_with(grouped, identifiers)


def read_identifiers(table: Table, column: str) -> pl.Series:
    """Return a column's identifiers, or refuse it if a spreadsheet seems to have changed some."""
    identifiers = normalise(table.columns[column])
    distinct = identifiers.unique().sort()
    if column in table.rounded:
        raise EpsiloError(
            f"{table.path}, column {column!r}: These identifiers are too long for the floating-"
            "point type that holds them, which has changed some. Export the column again as text."
        )
    if len(rounded := distinct.filter(distinct.str.contains(r"^\d([.,]\d+)?e\+\d+$"))):
        raise EpsiloError(
            f"{table.path}, column {column!r}: {rounded[0]!r} is an identifier that a spreadsheet "
            "rounded. Export the column again as text."
        )
    for reading in stems(distinct):
        if len(clashing := reading.filter(reading.is_duplicated())):
            first, second = distinct.filter(reading == clashing[0])[:2]
            raise EpsiloError(
                f"{table.path}, column {column!r}: {first!r} and {second!r} may be one patient, "
                "changed by a spreadsheet. Give each patient one spelling."
            )
    return identifiers

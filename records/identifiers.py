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
        .str.to_lowercase()
    )


def names_nobody(identifiers: pl.Series) -> pl.Series:
    return identifiers.is_in(_NO_IDENTIFIER)


def stem(identifiers: pl.Series) -> pl.Series:
    """Return what a spreadsheet cannot change: a number without leading zeros, `.0` or commas."""
    return _trim(_ungroup(identifiers))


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
    if len(rounded := distinct.filter(distinct.str.contains(r"^\d([.,]\d+)?e\+\d+$"))):
        raise EpsiloError(
            f"{table.path}, column {column!r}: {rounded[0]!r} is an identifier that a spreadsheet "
            "rounded. Export the column again as text."
        )
    # `1,000` may be 1 or 1000, so it is compared both ways.
    for stems in (stem(distinct), _trim(distinct)):
        if len(clashing := stems.filter(stems.is_duplicated())):
            first, second = distinct.filter(stems == clashing[0])[:2]
            raise EpsiloError(
                f"{table.path}, column {column!r}: {first!r} and {second!r} may be one patient, "
                "changed by a spreadsheet. Give each patient one spelling."
            )
    return identifiers

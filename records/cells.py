"""Reads typed values as numbers, dates and levels. No value has a say in how another is read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..study.codes import CodeList, UnreadableCode, label_key
from ..study.names import column_key
from ..study.pieces import Rejection
from .intake import reject
from .patients import MISSING, UNREADABLE, Indices

Numbers = NDArray[np.float64]

_NO_VALUE = ["", "na", "n/a", "#n/a", "nan", "null", "?", ".", "-", "unknown"]
_NUMBER = r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,3})?$"
_MAY_BE_THOUSANDS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_TIME = r"(t|,? +)[0-9]{1,2}:[0-9]{2}.*$"
# A day and a month that are both numbers may come in either order, unless the year leads.
_DATES = {
    r"^[0-9]{4}-[0-9]{1,2}-[0-9]{1,2}$": "%Y-%m-%d",
    r"^[0-9]{8}$": "%Y%m%d",
    r"^[0-9]{1,2}-[a-z]{3,9}-[0-9]{4}$": "%d-%B-%Y",
    r"^[a-z]{3,9}-[0-9]{1,2}-[0-9]{4}$": "%B-%d-%Y",
}
_FIRST_DAY, _LAST_DAY = -62_091, 84_006  # of 1800 and 2200, counted from 1970


@dataclass(frozen=True)
class Cells:
    """Records as an `Intake` yields them. What cannot be read is added to `rejected`."""

    records: pl.DataFrame
    rejected: list[Rejection]

    def typed(self, name: str) -> pl.Series:
        """The name is for messages. Polars would take one like ^x$ for a pattern."""
        return self.records[column_key(name)].fill_null("").alias(name.lstrip("^*"))

    def refuse(self, name: str, bad: NDArray | pl.Series, reason: str | dict[str, str]) -> None:
        which = pl.Series(values=bad, dtype=pl.Boolean)
        self.rejected.extend(reject(self.records, self.typed(name), which, reason))

    def read(self, name: str, read: Callable[[str], int]) -> Indices:
        """Return what `read` makes of each value, or `UNREADABLE`."""
        typed, numbers, reasons = self.typed(name), {}, {}
        for value in typed.unique():
            try:
                numbers[value] = int(read(value))
            except UnreadableCode as error:
                numbers[value], reasons[value] = UNREADABLE, str(error)
        found = typed.replace_strict(numbers, return_dtype=pl.Int64).cast(pl.Int64).to_numpy()
        self.refuse(name, found == UNREADABLE, reasons)
        return found

    def levels(self, name: str, levels: CodeList) -> Indices:
        """Return each value's position among `levels`."""

        def read(typed: str) -> int:
            try:
                return MISSING if (code := levels.read(typed)) is None else levels.positions[code]
            except UnreadableCode:
                if says_nothing(typed):
                    return MISSING
                shown = ", ".join(levels.codes[:5]) + (", ..." if len(levels.codes) > 5 else "")
                raise UnreadableCode(f"is none of the study's levels ({shown})") from None

        return self.read(name, read)

    def numbers(self, name: str, most: float = 0) -> Numbers:
        """NaN where there is none. `1.400` is in doubt if 1400 is within the public `most`."""
        plain = self._plain(name).str.replace("\N{MINUS SIGN}", "-", literal=True)
        read = plain.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).to_numpy()
        could_be = plain.str.contains(",") | pl.Series(np.abs(read) <= most / 1000)
        unclear = plain.str.contains(_MAY_BE_THOUSANDS) & could_be
        good = (plain.str.contains(_NUMBER) & ~unclear).to_numpy() & np.isfinite(read)
        self.refuse(name, unclear, "may have decimals or thousands; write it like 1.4 or 1400")
        bad = ~good & ~(unclear | plain.is_in(_NO_VALUE)).to_numpy()
        self.refuse(name, bad, "is not a number; write it like 12.5, with no unit")
        return np.where(good, read, np.nan)

    def days(self, name: str) -> Numbers:
        """Return dates as days since 1970, and NaN where there is none."""
        plain, text = self._plain(name), pl.col("text")
        tidy = plain.str.replace(_TIME, "").str.replace(r"^([0-9]{8})[.,]0+$", "$1")
        tidy = tidy.str.replace_all(r"[ ./,-]+", "-").to_frame("text")
        readings = (
            pl.when(text.str.contains(shape)).then(text).str.to_date(form, strict=False)
            for shape, form in _DATES.items()
        )
        days = tidy.select(pl.coalesce(readings).cast(pl.Int32).cast(pl.Float64)).to_series()
        good = days.is_between(_FIRST_DAY, _LAST_DAY).fill_null(False)
        reason = "is not a date in a form that is beyond doubt; write it like 2024-03-18"
        self.refuse(name, ~good & ~plain.is_in(_NO_VALUE), reason)
        return np.where(good.to_numpy(), days.to_numpy(), np.nan)

    def _plain(self, name: str) -> pl.Series:
        typed = self.typed(name).str.normalize("NFKC")
        return typed.str.strip_chars().str.strip_chars_start("'").str.to_lowercase()


def says_nothing(typed: str) -> bool:
    return label_key(typed) in _NO_VALUE

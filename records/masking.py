"""Masks what says when and where a report was written, and nothing about the tumor.

Saved models depend on every detail here. A change needs a new model format.
"""

from collections.abc import Callable

import polars as pl

MASK = "[masked]"

_DAY, _TWO, _YEAR = r"(?:[012]?\d|3[01])", r"(?:[012]\d|3[01])", r"(?:19|20)\d\d"
MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t(?:ember)?)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
# Each shape has three parts or a whole year, which `2/14` nodes and `0.5-1.2` cm do not.
_DATES = (
    rf"\b{_DAY}/{_DAY}/(?:19|20)?\d\d\b",
    rf"\b{_DAY}[.-]{_DAY}[.-]{_YEAR}\b",
    rf"\b{_TWO}(?:\.{_TWO}\.|-{_TWO}-)\d\d\b",
    rf"\b{_YEAR}[/.-]{_DAY}[/.-]{_DAY}\b",
    rf"\b{_DAY}(?:st|nd|rd|th)?[ -]{MONTH}(?:\.?,? {_YEAR}|-(?:19|20)?\d\d)\b",
    rf"\b{MONTH}\.? (?:{_DAY}(?:st|nd|rd|th)?,? )?{_YEAR}\b",
)
_PHONES = (
    r"(?:\+?\b1[ .-])?(?:\(\d{3}\) ?|\b\d{3}[ .-])\d{3}[.-]\d{4}\b",
    r"\B\+\d{1,3}(?:[ .-]\d{2,4}){3,5}\b",
)
_ACCESSIONS = (
    # A laboratory's letters, a year and a serial number. `CD` and `CK` begin markers instead.
    r"\b(?:[abd-z][a-z]{0,3}|c(?:[a-ce-jl-z][a-z]{0,2})?)-?(?:19|20)?\d\d-\d{4,}\b",
    r"\bsp?-?\d\d-\d{3}\b",
    r"\b\d\d-\d{5,}\b",
)
# ASCII classes keep the search on its fast path, whatever else a text holds.
_MASKED = "(?i-u)" + "|".join([*_DATES, *_PHONES, *_ACCESSIONS])


def normalise_texts(texts: pl.Series) -> pl.Series:
    """Return texts in one Unicode form, with dates, phone numbers and accession numbers masked."""
    texts = change_beyond_ascii(
        texts, lambda wide: wide.str.normalize("NFKC").str.replace_all(r"\p{Cf}", "")
    )
    return texts.str.replace_all(_MASKED, MASK)


def change_beyond_ascii(texts: pl.Series, change: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Spare plain ASCII texts, which are most, a slow change that would leave them as they are."""
    places = (texts.str.len_bytes() != texts.str.len_chars()).arg_true()
    return texts.clone().scatter(places, change(texts.gather(places))) if len(places) else texts

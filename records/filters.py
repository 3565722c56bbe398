"""Whether one typed value meets a study's condition. No other record has a say."""

import re
import unicodedata

from ..study.codes import BUILT_IN, UnreadableCode
from ..study.filters import Ages, Sites, Years
from .masking import MONTH

_OLDEST = 130  # NAACCR writes 999 for an unknown age
_YEAR, _NUMBER, _WORD, _GAP = (
    r"(1[89]\d\d|20\d\d)",
    r"\d\d?(?:st|nd|rd|th)?",
    r"[^\W\d]{3,}",
    "[ ./,-]+",
)
_AGE = re.compile(r"(\d+(?:[.,]\d+)?(?:e[+-]?\d\d?)?)(?: ?(?:y|yrs?|years?))?", re.IGNORECASE)
_TIME = r"(?:(?:T|,? +)\d\d?:\d\d.*)?"
# Only the year is needed, so it does not matter whether the day or the month comes first.
_DATES = [
    re.compile(shape + _TIME, re.IGNORECASE)
    for shape in (
        rf"{_YEAR}(?:(?:0\d|1[0-2]|99)(?:[0-3]\d|99)?(?:\d{{4}}|\d{{6}})?)?(?:[.,]0+)?",
        rf"{_YEAR}{_GAP}(?:{_NUMBER}|{MONTH})(?:{_GAP}{_NUMBER})?\.?",
        # Beside a day, any word may be a month or a weekday. Alone, it may be `before`.
        rf"(?:{_WORD}{_GAP}){{0,2}}{_NUMBER}{_GAP}(?:(?:{_NUMBER}|{_WORD}){_GAP})?{_YEAR}",
        rf"{MONTH}{_GAP}{_YEAR}",
        rf"\d\d?[A-Za-z]{{3}}{_YEAR}(?::.*)?",  # as SAS writes them
    )
]


def meets(condition: Years | Ages | Sites, typed: str) -> bool:
    """Raises `UnreadableCode` if the value does not say."""
    if not (typed := " ".join(unicodedata.normalize("NFKC", typed[:100]).split())):
        raise UnreadableCode("is blank")
    if isinstance(condition, Sites):
        codes = (BUILT_IN[f"icd-o-3-{level}"].read(typed) for level in ("site", "subsite"))
        return any(code in condition.codes for code in codes)
    number = read_year(typed) if isinstance(condition, Years) else read_age(typed)
    return condition.min <= number <= condition.max


def read_year(typed: str) -> int:
    for shape in _DATES:
        if match := shape.fullmatch(typed):
            return int(match[1])
    if re.fullmatch(r"\d{5}([.,]\d+)?", typed):
        raise UnreadableCode("may be a spreadsheet's day number; format the column as dates")
    raise UnreadableCode("is not a date with a year of four digits; write it like 2024-03-18")


def read_age(typed: str) -> int:
    """Return the years completed."""
    match = _AGE.fullmatch(typed)
    if not match or (age := float(match[1].replace(",", "."))) >= _OLDEST + 1:
        raise UnreadableCode(f"is not an age in years, from 0 to {_OLDEST}")
    return int(age)

"""Public code lists, and how to read a code as people type it.

The built-in lists hold codes only. Their wording belongs to the standards' owners, so it comes
from a file that the user supplies.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property


class UnreadableCode(ValueError):
    """A typed value that is no code of the list. Its message is the reason."""


@dataclass(frozen=True)
class CodeList:
    """The codes that a task may take, in their standard spelling."""

    codes: tuple[str, ...]
    spell: Callable[[str], str | None]
    """Turns a typed value into the standard spelling, or None if it leaves this field open."""
    edition: str | None = None
    wording: Mapping[str, str] = field(default_factory=dict)
    """Descriptions that the list itself supplies."""
    within: str | None = None
    """The built-in list that reads each of these codes as the wider one which holds it."""

    @cached_property
    def positions(self) -> dict[str, int]:
        return {code: position for position, code in enumerate(self.codes)}

    def read(self, typed: str) -> str | None:
        """Return the code that `typed` means, or None if it is missing. Never guesses."""
        if not (typed := _plain(typed)):
            return None
        code = self.spell(typed)
        if code is not None and code not in self.positions:
            raise UnreadableCode("is not in the task's list of codes")
        return code


def list_labels(labels: Sequence[str]) -> CodeList:
    """Return the list for labels that a study spells out."""
    by_key = {label_key(label): label for label in labels}
    return CodeList(
        tuple(labels),
        lambda typed: by_key.get(label_key(typed), typed),
        wording={label: label for label in labels if not label.isdigit()},
    )


def label_key(label: str) -> str:
    """Return what is left of a label without case, extra spaces and a spreadsheet's `.0`."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", _plain(label).casefold())


def recoder(changes: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that makes `changes` to a typed code, however either is spelled.

    A change of a histology alone keeps the behavior that was typed with it.
    """
    by_key = {code_key(old): new for old, new in changes.items()}

    def recode(typed: str) -> str:
        if (key := code_key(typed)) in by_key:
            return by_key[key]
        if (whole := re.fullmatch(r"(\d{4})(/\d)", key)) and whole[1] in by_key:
            new = code_key(by_key[whole[1]])
            return new + whole[2] if re.fullmatch(r"\d{4}", new) else by_key[whole[1]]
        return typed

    return recode


def code_key(typed: str) -> str:
    """Return one spelling of a code of any edition, whether or not a built-in list has it."""
    if match := _MORPHOLOGY.fullmatch(plain := _plain(typed)):
        return "/".join(filter(None, match.groups()))
    if match := _TOPOGRAPHY.fullmatch(plain):
        return "C" + ".".join(filter(None, match.groups()))
    return label_key(plain)


def _plain(typed: str) -> str:
    """Return text with single spaces, and one form for full-width digits and for accents."""
    return " ".join(unicodedata.normalize("NFKC", typed).split())


# Two bare digits are refused: `19` may be site C19, or subsite C01.9 that lost its zero.
_TOPOGRAPHY = re.compile(r"C ?(\d\d)(?:[.,]?(\d))?|(\d\d)[.,]?(\d)", re.IGNORECASE | re.ASCII)
_MORPHOLOGY = re.compile(r"(?:M[- ]?)?(\d{4})(?: ?/? ?(\d))?(?:[.,]0)?", re.IGNORECASE | re.ASCII)


def _split_topography(typed: str) -> tuple[str, str | None]:
    if not (match := _TOPOGRAPHY.fullmatch(typed)):
        raise UnreadableCode("is not an ICD-O-3 site; write it like C50.9 or C509")
    site, digit = match[1] or match[3], match[2] or match[4]
    subsite = None if digit is None else f"C{site}.{digit}"
    if digit is not None and digit not in _SUBSITE_DIGITS.get(site, ""):
        raise UnreadableCode("is not a subsite that ICD-O-3 defines")
    return f"C{site}", subsite


def _split_morphology(typed: str) -> tuple[str, str | None]:
    # The range keeps a spreadsheet's day number, such as 45123, from passing for behavior 3.
    if not (match := _MORPHOLOGY.fullmatch(typed)) or int(match[1]) not in _HISTOLOGIES:
        raise UnreadableCode("is not an ICD-O-3 morphology; write it like 8500 or 8500/3")
    if match[2] is not None and match[2] not in _BEHAVIORS:
        raise UnreadableCode("ends in a behavior that ICD-O-3 does not define")
    return match[1], match[2]


def _spell_behavior(typed: str) -> str | None:
    digit = label_key(typed).removeprefix("/")
    if len(digit) == 1:
        return digit
    if not _MORPHOLOGY.fullmatch(typed):
        raise UnreadableCode("is not an ICD-O-3 behavior; write it like 3 or 8500/3")
    return _split_morphology(typed)[1]


def _spell_laterality(typed: str) -> str:
    key = label_key(typed)
    for code, names in _LATERALITIES.items():
        if key == code or key in names:
            return code
    raise UnreadableCode("is not a NAACCR laterality; write 0-5 or 9, or right or left")


def _spell_answer(typed: str) -> str:
    for answer, spellings in _ANSWERS.items():
        if label_key(typed) in spellings:
            return answer
    raise UnreadableCode("is not yes or no")


_ANSWERS = {"no": ("no", "n", "false", "0"), "yes": ("yes", "y", "true", "1")}
# Each site, with the digits that may follow its point.
_SUBSITE_DIGITS: dict[str, str] = {
    entry[:2]: entry[3:]
    for entry in """
    00:012345689 01:9 02:0123489 03:019 04:0189 05:01289 06:01289 07:9 08:0189 09:0189
    10:0123489 11:012389 12:9 13:01289 14:028 15:01234589 16:012345689 17:012389
    18:0123456789 19:9 20:9 21:0128 22:01 23:9 24:0189 25:01234789 26:089 30:01 31:012389
    32:012389 33:9 34:012389 37:9 38:012348 39:089 40:012389 41:0123489 42:01234
    44:0123456789 47:012345689 48:0128 49:012345689 50:012345689 51:01289 52:9 53:0189
    54:012389 55:9 56:9 57:01234789 58:9 60:01289 61:9 62:019 63:012789 64:9 65:9 66:9
    67:0123456789 68:0189 69:012345689 70:019 71:0123456789 72:01234589 73:9 74:019
    75:01234589 76:01234578 77:01234589 80:9
    """.split()  # noqa: SIM905 (a table reads better than 70 quoted strings)
}
# The whole range, so that codes which an update added or retired are read too.
_HISTOLOGIES = range(8000, 9994)
_BEHAVIORS = ("0", "1", "2", "3", "6", "9")
_LATERALITIES = {
    "0": ("not paired",),
    "1": ("right", "r", "rt"),
    "2": ("left", "l", "lt"),
    "3": ("one side unspecified",),
    "4": ("bilateral",),
    "5": ("midline",),
    "9": ("unknown",),
}

BUILT_IN: Mapping[str, CodeList] = {
    "icd-o-3-site": CodeList(
        tuple(f"C{site}" for site in _SUBSITE_DIGITS),
        lambda typed: _split_topography(typed)[0],
        edition="3.2",
    ),
    "icd-o-3-subsite": CodeList(
        tuple(f"C{site}.{digit}" for site, digits in _SUBSITE_DIGITS.items() for digit in digits),
        lambda typed: _split_topography(typed)[1],
        edition="3.2",
        within="icd-o-3-site",
    ),
    "icd-o-3-histology": CodeList(
        tuple(str(number) for number in _HISTOLOGIES),
        lambda typed: _split_morphology(typed)[0],
        edition="3.2",
    ),
    "icd-o-3-behavior": CodeList(_BEHAVIORS, _spell_behavior, edition="3.2"),
    "naaccr-laterality": CodeList(
        tuple(_LATERALITIES),
        _spell_laterality,
        edition="25",
        wording={code: _LATERALITIES[code][0] for code in "1245"},
    ),
    "yes-no": CodeList(tuple(_ANSWERS), _spell_answer),
}

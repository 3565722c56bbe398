"""HL7 version 2 as text: messages, segments, delimiters and escapes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..study.errors import EpsiloError

MAX_MESSAGE = 100_000_000
"""Characters in one message, which may carry a report as a PDF file."""

OPENING = re.compile(r"(?:MSH|FHS|BHS)([^\w\s])([^\w\s]{4,5})(?:\1|\s|$)")

_FRAMING = "\ufeff\x0b\x1c\x1a \t\r\n"  # a link's start and end marks, and DOS's end of file
_NAME = re.compile("[A-Z][A-Z0-9]{2}")
_ESCAPES = r"[FSRETHN]|X(?:[0-9A-Fa-f]{2})+|\.(?:br|sp|ce|fi|nf|in|ti|sk) ?[+-]?\d*"
_TRAILERS = {"FHS": "FTS", "BHS": "BTS"}


@dataclass(frozen=True)
class Delimiters:
    field: str
    component: str
    repetition: str
    escape: str
    subcomponent: str

    def unescape(self, text: str) -> str:
        if self.escape not in text:
            return text
        mark = re.escape(self.escape)
        return re.sub(f"{mark}({_ESCAPES}){mark}", lambda found: self._mean(found[1]), text)

    def _mean(self, escape: str) -> str:
        if escape in ("F", "S", "R", "E", "T"):
            return dict(zip("FSRET", vars(self).values(), strict=True))[escape]
        if escape.startswith("X"):
            return bytes.fromhex(escape[1:]).decode(errors="replace")
        return "\n" if escape[:3] in (".br", ".sp", ".ce") else " " * escape.startswith(".")


@dataclass(frozen=True)
class Segment:
    line: int
    fields: list[str]
    """Numbered as the standard numbers them, after the segment's name."""
    delimiters: Delimiters

    @property
    def name(self) -> str:
        return self.fields[0]

    def repetitions(self, field: int) -> list[str]:
        typed = self.fields[field] if field < len(self.fields) else ""
        return [] if typed in ("", '""') else typed.split(self.delimiters.repetition)

    def read(self, field: int, component: int = 1) -> str:
        """Return a component of a field's first repetition."""
        return self.component(next(iter(self.repetitions(field)), ""), component)

    def component(self, repetition: str, number: int) -> str:
        components = repetition.split(self.delimiters.component)
        return self.delimiters.unescape("".join(components[number - 1 : number])).strip()


def split_messages(path: Path, lines: Iterable[str]) -> Iterator[list[Segment]]:
    """Yield each message's segments, the first of which is its MSH."""
    message: list[Segment] = []
    awaited, count, size = [], 0, 0
    for segment, length in _read_segments(path, lines):
        if message and segment.name in ("MSH", *_TRAILERS, *_TRAILERS.values()):
            yield message
            message = []
        if segment.name in _TRAILERS:
            awaited.append(_TRAILERS[segment.name])
            count = 0
        elif segment.name in _TRAILERS.values():
            stated = segment.read(1)[:20]
            if segment.name == "BTS" and stated.isdecimal() and int(stated) != count:
                raise _refuse(path, segment.line, f"The batch has {count} of {stated} messages")
            awaited, count = [name for name in awaited if name != segment.name], 0
        elif segment.name == "MSH":
            message, count, size = [segment], count + 1, length
        elif not message:
            raise _refuse(path, segment.line, f"This {segment.name} is in no message")
        elif (size := size + length) > MAX_MESSAGE:
            raise _refuse(path, segment.line, f"This message is over {MAX_MESSAGE:,} characters")
        else:
            message.append(segment)
    if awaited:
        raise EpsiloError(f"{path}: It ends before its {awaited[-1]} segment. Copy it again.")
    if message:
        yield message


def _read_segments(path: Path, lines: Iterable[str]) -> Iterator[tuple[Segment, int]]:
    delimiters = None
    for number, line in enumerate(lines, 1):
        # NAACCR's guide prints each segment's end as `<CR>`, and files made from it keep that.
        if not (line := line.strip(_FRAMING).removesuffix("<CR>")):
            continue
        if opening := OPENING.match(line):
            delimiters = Delimiters(opening[1], *opening[2][:4])
        if delimiters is None:
            raise _refuse(path, number, "HL7 opens with an MSH, FHS or BHS segment, unlike this")
        fields = line.split(delimiters.field)
        if opening:
            fields.insert(1, delimiters.field)  # the standard counts it as field 1
        if not _NAME.fullmatch(fields[0]):
            raise _refuse(path, number, r"This is no segment; a line break in a text is \.br\ ")
        yield Segment(number, fields, delimiters), len(line)
    if delimiters is None:
        raise EpsiloError(f"{path}: The file is empty. It needs HL7 messages.")


def _refuse(path: Path, line: int, cause: str) -> EpsiloError:
    return EpsiloError(f"{path}, line {line}: {cause.strip()}. Copy or export the messages again.")

"""Opens users' files, plain or gzipped, and refuses one that would swamp the machine."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import chardet

from .errors import EpsiloError

MAX_LINE = 50_000_000
"""Bytes between two line ends."""
MAX_EXPANSION = 500
"""Unpacked bytes for each packed one. NAACCR XML, which packs best, has 15 to 25."""

_ANY_EXPANSION = 20_000_000  # bytes to which a file may unpack, however small it is
_BLOCK = 2**20
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_COUNTED_BY_LINE = (".xml", ".hl7", ".jsonl", ".ndjson")


def format_suffix(path: Path) -> str:
    """Return `.xml` for `cases.XML.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def name_place(path: str | Path, *rows: int) -> str:
    unit = "line" if format_suffix(Path(path)) in _COUNTED_BY_LINE else "row"
    return f"{path}, {unit}{'s' * (len(rows) > 1)} {' and '.join(map(str, rows))}"


def limit_expansion(path: Path, packed: int, unpacked: int, *, free: int = _ANY_EXPANSION) -> None:
    if unpacked > max(free, MAX_EXPANSION * packed):
        raise EpsiloError(
            f"{path}: This unpacks to over {MAX_EXPANSION} times its size, as no export does. If "
            "you trust it, save it again as a plain file."
        )


@contextmanager
def open_stored(path: Path) -> Iterator[BinaryIO]:
    """Yield the file's bytes as they lie on the disk."""
    try:
        with path.open("rb") as file:
            yield file
    except gzip.BadGzipFile, zlib.error, EOFError:
        raise EpsiloError(f"{path}: Not a whole gzip file. Copy or export it again.") from None
    except OSError as error:
        raise EpsiloError(f"{path}: {error.strerror or error}. Check the path.") from None


@contextmanager
def open_bytes(
    path: Path, on_read: Callable[[int], None] = lambda position: None, *, lines: bool = False
) -> Iterator[io.BufferedReader]:
    """Yield the file's bytes, unpacked if its name ends in `.gz`."""
    with open_stored(path) as stored:
        yield io.BufferedReader(_Guarded(path, stored, on_read, lines), _BLOCK)


@contextmanager
def open_text(
    path: Path, encoding: str | None, on_read: Callable[[int], None] = lambda position: None
) -> Iterator[TextIO]:
    """Yield the file's text, with its line ends as they are."""
    with open_bytes(path, on_read, lines=True) as file:
        if encoding is None and (encoding := _detect_encoding(file.peek())) == "cp1252":
            _refuse_mixture(path)
        try:
            yield io.TextIOWrapper(file, encoding, newline="")
        except UnicodeError:
            raise EpsiloError(
                f"{path}: This is not {encoding} text throughout. Save it as UTF-8, or name its "
                'encoding in a mapping file, like encoding = "cp1252".'
            ) from None


def _detect_encoding(start: bytes) -> str:
    found = chardet.detect(start, max_bytes=_BLOCK, include_encodings=_ENCODINGS)["encoding"]
    return "utf-8" if found in (None, "ascii") else codecs.lookup(found).name


def _refuse_mixture(path: Path) -> None:
    """One patient's stray byte in a UTF-8 file must not change how all the others are read."""
    firsts: dict[bool, int] = {}
    with open_text(path, "latin-1") as file:
        for number, line in enumerate(file, 1):
            if not line.isascii():
                is_utf_8 = "\ufffd" not in line.encode("latin-1").decode(errors="replace")
                firsts.setdefault(is_utf_8, number)
    if len(firsts) > 1:
        raise EpsiloError(
            f"{path}: Line {firsts[True]} is UTF-8 and line {firsts[False]} is not. Save it in one "
            'encoding, or name that in a mapping file, like encoding = "cp1252".'
        )


class _Guarded(io.RawIOBase):
    def __init__(
        self, path: Path, stored: BinaryIO, on_read: Callable[[int], None], lines: bool
    ) -> None:
        self._path, self._stored, self._on_read, self._lines = path, stored, on_read, lines
        self._source = gzip.GzipFile(fileobj=stored) if path.suffix.lower() == ".gz" else stored
        self._unpacked = self._line = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._source.read(len(buffer))
        buffer[: len(block)] = block
        self._unpacked += len(block)
        limit_expansion(self._path, position := self._stored.tell(), self._unpacked)
        self._line = 0 if b"\n" in block or b"\r" in block else self._line + len(block)
        if self._lines and self._line > MAX_LINE:
            raise EpsiloError(
                f"{self._path}: A line has over {MAX_LINE:,} bytes. Is this the right file?"
            )
        self._on_read(position)
        return len(block)

"""Finds a registry's files, and reads any of them under a study's column names."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from ..study.errors import EpsiloError
from ..study.files import format_suffix
from ..study.names import column_key
from ..study.pieces import Table, Wanted, limit_fields
from ..study.tables import READERS, Reader, choose_reader
from . import bardi
from .hl7 import holds_messages, read_hl7
from .linkage import Linkage
from .mapping import Mapping, load_mapping
from .naaccr import STAND_INS, is_dictionary, read_naaccr

Progress = Callable[[str, int, int], None]

DISPLACED = "(unmapped)"
"""Ends the key of a file's own column, if a mapping gives its name to another."""

_QUICK = 2_000_000  # bytes that are read too soon to need a progress bar
_READERS: dict[str, Reader] = {
    **READERS,
    **dict.fromkeys([".parquet", ".pq"], bardi.read_any_parquet),
    ".xml": read_naaccr,
    ".hl7": read_hl7,
}

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """Files, folders or patterns such as `exports/*.xml.gz`, and what it takes to read them."""

    paths: tuple[Path, ...]
    mapping: Mapping | None = None
    linkage: Path | None = None
    progress: Progress = field(default=lambda what, done, total: None, compare=False)

    @classmethod
    def of(
        cls,
        path: str | Path,
        *more: str | Path,
        mapping: str | Path | None = None,
        linkage: str | Path | None = None,
    ) -> Source:
        loaded = None if mapping is None else load_mapping(mapping)
        return cls(
            tuple(map(Path, (path, *more))), loaded, None if linkage is None else Path(linkage)
        )

    def __str__(self) -> str:
        first, *more = self.paths
        return f"{first} and {len(more):,} more" if more else str(first)

    @cached_property
    def files(self) -> list[Path]:
        """In the order in which they are read. Each is read once, however often it is named."""
        return [path for path, is_read in self._found if is_read]

    @property
    def skipped(self) -> list[Path]:
        """Files in a folder or a pattern that hold no records of any known format."""
        return [path for path, is_read in self._found if not is_read]

    def warn_of_skipped(self) -> None:
        if skipped := self.skipped:
            _logger.warning(f"Files of no known format: {len(skipped):,}, such as {skipped[0]}.")

    @cached_property
    def _found(self) -> list[tuple[Path, bool]]:
        found: dict[Path, tuple[Path, bool]] = {}
        for given in self.paths:
            if given.is_dir() or (not given.exists() and re.search(r"[*?[]", str(given))):
                own = [(path, _holds_records(path)) for path in _expand(given)]
                if not any(is_read for _, is_read in own):
                    raise EpsiloError(f"{given}: No file here ends in {', '.join(_READERS)}.")
            else:
                own = [(given, True)]
            found |= {path.resolve(): (path, is_read) for path, is_read in own}
        if self.linkage is not None:
            found.pop(self.linkage.resolve(), None)
        if not any(is_read for _, is_read in found.values()):
            raise EpsiloError(f"{self}: This is only the linkage file. Give the messages too.")
        return list(found.values())

    def read(
        self,
        required: Sequence[str],
        optional: Sequence[str] = (),
        *,
        everything: bool = False,
        training: bool = True,
    ) -> Iterator[Table]:
        """Yield the columns a piece at a time. With `everything`, others come under their keys."""
        mapping, named = self.mapping or Mapping(), list(dict.fromkeys([*required, *optional]))
        needed = dict.fromkeys(own for name in required for own in mapping.own_names(name))
        others = dict.fromkeys(own for name in optional for own in mapping.own_names(name))
        linkage = Linkage(self.linkage, mapping) if self.linkage and training else None
        # A linkage file may have its own name for the accession, but a message does not.
        stand_ins = STAND_INS | {column_key(mapping.own_names("accession")[0]): "accession"}
        sizes = [path.stat().st_size if path.is_file() else 0 for path in self.files]
        done, total = 0, sum(sizes)

        def show(position: int) -> None:
            if total > _QUICK:
                self.progress("Reading", done + position, total)

        for path, size in zip(self.files, sizes, strict=True):
            wanted = Wanted(
                path,
                list(needed),
                [name for name in others if name not in needed],
                everything=everything,
                stand_ins=stand_ins,
                encoding=mapping.encoding,
                sheet=mapping.sheet,
                on_read=show,
            )
            for table in _choose_reader(wanted, linkage, training)(wanted):
                yield _rename(limit_fields(table), wanted, mapping, named)
            done += size


Files = str | Path | Source


def as_source(files: Files) -> Source:
    if not isinstance(files, Source | str | os.PathLike):
        raise EpsiloError(f"Give the path of the records, not a {type(files).__name__}.")
    return files if isinstance(files, Source) else Source.of(files)


def _expand(given: Path) -> list[Path]:
    """Return the files in the order of their names, with `part-2` before `part-10`."""
    pattern = str(Path(glob.escape(str(given)), "**") if given.is_dir() else given)
    matches = map(Path, glob.iglob(pattern, recursive=True))  # noqa: PTH207 (it skips hidden files)
    return sorted(
        (path for path in matches if not path.is_dir() and not bardi.is_part(path)),
        key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(30), str(path).lower()), path),
    )


def _holds_records(path: Path) -> bool:
    suffix = format_suffix(path)
    if suffix not in _READERS or path.name.startswith("~$"):  # Excel's mark for an open workbook
        return False
    return suffix != ".xml" or not is_dictionary(path)


def _choose_reader(wanted: Wanted, linkage: Linkage | None, training: bool) -> Reader:
    path, reader = wanted.path, choose_reader(wanted.path, _READERS)
    if reader is not read_hl7 and not (
        format_suffix(path) == ".txt" and holds_messages(path, wanted.encoding)
    ):
        return reader
    if training and linkage is None:
        raise EpsiloError(
            f"{path}: HL7 messages carry no labels, and only a laboratory's patient numbers. Give "
            "--linkage, a table with each accession's patient_id and labels."
        )
    return partial(read_hl7, linkage=linkage)


def _rename(table: Table, wanted: Wanted, mapping: Mapping, named: list[str]) -> Table:
    made = [mapping.make_column(name, table.columns) for name in named]
    taken = set(map(column_key, named))
    rest = [
        column.alias(column.name + DISPLACED) if column.name in taken else column
        for column in table.columns
        if column.name not in wanted.named
    ]
    return replace(
        table,
        columns=pl.DataFrame([*(column for column in made if column is not None), *rest]),
        altered=frozenset(n for n in named if table.altered.intersection(mapping.own_names(n))),
    )

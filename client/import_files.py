"""An import on disk.

Its folder holds `about.json`, the cohort of each of its patients, and their records in Parquet
files small enough to read whole.
"""

import json
from pathlib import Path
from typing import Literal

import polars as pl
from pyarrow import ArrowException
from pyarrow.parquet import read_metadata

from ..records.mapping import Mapping
from ..study.errors import EpsiloError
from ..study.frozen import Frozen
from ..study.validation import validate
from .home import RegistryHome

_ABOUT, PATIENTS, COHORT = "about.json", "patients.parquet", "the cohort"


class About(Frozen):
    format: Literal[1] = 1
    dataset: str
    cohort: str
    units: tuple[str, ...]
    """The keys of the columns that named the patients."""
    rivals: tuple[str, ...]
    """The keys of those that said something else."""
    left_out: bool
    """Whether the files had anyone who had been removed."""
    columns: tuple[str, ...] | None
    """Those in the files' headers. A format that has no header declares every column."""
    mapping: Mapping
    stamp: int


def import_folder(home: RegistryHome, number: int) -> Path:
    return home.folder / "records" / str(number)


def list_pieces(folder: Path) -> list[Path]:
    return sorted(folder.glob("records-*.parquet"))


def read_stored(path: Path, columns: list[str] | None = None) -> pl.DataFrame:
    """Return those of `columns` that the file has."""
    with path.open("rb") as file:
        stored = pl.read_parquet_schema(file)
        file.seek(0)
        return pl.read_parquet(file, columns=[n for n in stored if not columns or n in columns])


def read_about(folder: Path) -> About:
    return validate(About, json.loads((folder / _ABOUT).read_bytes()), source=folder / _ABOUT)


def write_stored(records: pl.DataFrame, path: Path) -> int:
    path.touch(0o600)
    with path.open("wb") as file:
        records.write_parquet(file, compression_level=1, statistics=False)
    return len(records)


def write_piece(number: int, records: pl.DataFrame, folder: Path) -> int:
    return write_stored(records, folder / f"records-{number:06}.parquet")


def write_about(about: About, folder: Path) -> None:
    (folder / _ABOUT).touch(0o600)
    (folder / _ABOUT).write_text(about.model_dump_json(), encoding="utf-8")


def count_rows(home: RegistryHome, number: int) -> int:
    """Return how many an import holds, from its files' footers."""
    path = folder = import_folder(home, number)
    try:
        read_metadata(path := folder / PATIENTS)
        return sum(read_metadata(path := piece).num_rows for piece in list_pieces(folder))
    except OSError, ArrowException:
        raise EpsiloError(
            f"{path} is missing or damaged. Restore the home from a backup."
        ) from None

"""A registry's records over the years.

Each import is a numbered folder, so a snapshot is just a number. It holds `about.json`, the
cohort of each of its patients, and their records in Parquet files small enough to read whole.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

import polars as pl
from pyarrow import ArrowException
from pyarrow.parquet import read_metadata

from ..privacy.charges import Charge
from ..privacy.ledger import EVERY_COHORT
from ..records.drafts import replacing, scratch_folder
from ..records.identifiers import stems
from ..records.intake import MARKS, PART, PATIENT, Intake
from ..records.mapping import Mapping
from ..records.naaccr import STAND_INS
from ..records.reading import Reading, group_records
from ..records.sources import DISPLACED, Files, Source, as_source
from ..records.threads import map_ahead
from ..study.errors import EpsiloError
from ..study.fields import Cohort, Name
from ..study.frozen import Frozen
from ..study.kinds import Column
from ..study.names import column_key
from ..study.pieces import Rejection
from ..study.schema import StudyFile
from ..study.validation import validate
from . import witness
from .cohorts import assign_cohorts, concealer
from .home import EVERYONE, RegistryHome

_ABOUT, PATIENTS, _COHORT = "about.json", "patients.parquet", "the cohort"
REMOVED = "false"
"""What an import that was removed has in place of its columns."""

_PIECE = "records-{:06}.parquet"


class _Destination(Frozen):
    dataset: Name
    cohort: Cohort
    patient: Column


class _About(Frozen):
    format: Literal[1] = 1
    dataset: str
    cohort: str
    units: tuple[str, ...]
    """The keys of the columns that named the patients."""
    columns: tuple[str, ...] | None
    """Those in the files' headers. A format that has no header declares every column."""
    mapping: Mapping
    stamp: int


@dataclass(frozen=True)
class Added:
    records: int
    patients: int
    new_patients: int
    cohort: str
    """Of the new patients."""
    left_out: int
    """How many of the files' patients have been removed, and stay so."""
    kept_mapping: bool
    """Whether the mapping of an earlier import was used."""
    rejected: list[Rejection]
    skipped_files: list[str]


@dataclass(frozen=True)
class Import:
    number: int
    dataset: str
    cohort: str
    columns: list[str] | None
    """As in `_About`."""


def add_records(
    home: RegistryHome,
    files: Files,
    *,
    dataset: str,
    patient: str = "patient_id",
    cohort: str | None = None,
) -> Added:
    """Import files, all or none. A record replaces an earlier one of the same patient and `record`.

    Files that come with no mapping are read with that of the data set's latest import.
    Patients who have been removed are left out.
    """
    cohort = str(datetime.now(UTC).year) if cohort is None else cohort
    to = validate(_Destination, {"dataset": dataset, "cohort": cohort, "patient": patient})
    source = as_source(files)
    mapping = source.mapping or _latest_mapping(home, to.dataset)
    intake = Intake(replace(source, mapping=mapping), to.patient)
    usual = [name for name in STAND_INS if name != column_key("patient_id")]
    # The ledger is locked only at the end, so a long import holds up no study.
    with scratch_folder(home.subfolder("records")) as staged:
        mapped = [*mapping.columns, *mapping.recode]
        with home.database.transaction():  # a removal that starts after this fails the import
            witness.check(home)
            admit = partial(_admit, concealer(home), home.barred())
        pieces = enumerate(map(admit, intake.read(mapped, usual, everything=True)))
        count = sum(
            map_ahead(lambda own: write_stored(own[1], staged / _PIECE.format(own[0])), pieces)
        )
        about = _About(
            dataset=to.dataset,
            cohort=to.cohort,
            units=tuple(sorted(intake.units)),
            columns=tuple(sorted(intake.columns)) if intake.headed else None,
            mapping=mapping,
            stamp=home.stamp(),
        )
        (staged / _ABOUT).touch(0o600)
        (staged / _ABOUT).write_text(about.model_dump_json(), encoding="utf-8")
        patients = admit(pl.DataFrame({PATIENT: intake.patients}))[PATIENT]
        with home.database.transaction():
            recover_imports(home)
            _refuse_another_unit(home, intake)
            cohorts, new = _assign(home, patients, to.cohort, source)
            write_stored(pl.DataFrame({PATIENT: patients, _COHORT: cohorts}), staged / PATIENTS)
            with replacing(import_folder(home, _register(home, about))) as draft:
                staged.rename(draft)
    kept = source.mapping is None and mapping != Mapping()
    skipped = [str(path) for path in intake.source.skipped]
    left_out = len(intake.patients) - len(patients)
    return Added(count, len(patients), new, to.cohort, left_out, kept, intake.rejected, skipped)


def _admit(conceal: Callable[[str], str], barred: set[str], records: pl.DataFrame) -> pl.DataFrame:
    if not barred:
        return records
    admitted = [conceal(stem) not in barred for stem in stems(records[PATIENT])[0]]
    return records.filter(pl.Series(admitted, dtype=pl.Boolean))


def _latest_mapping(home: RegistryHome, dataset: str) -> Mapping:
    with home.database.transaction():
        recover_imports(home)
    numbers = [own.number for own in list_imports(home) if own.dataset == dataset]
    return _read_about(import_folder(home, numbers[-1])).mapping if numbers else Mapping()


def _register(home: RegistryHome, about: _About) -> int:
    number, lists = latest_snapshot(home) + 1, map(json.dumps, (about.units, about.columns))
    insert = "INSERT INTO imports VALUES (?, ?, ?, ?, ?, ?)"
    home.database.run(insert, number, about.dataset, about.cohort, *lists, about.stamp)
    return number


def recover_imports(home: RegistryHome) -> None:
    """Take back the imports that a restored ledger does not know. Call it in a transaction."""
    while (folder := import_folder(home, latest_snapshot(home) + 1)).exists():
        for (cohort,), own in read_stored(folder / PATIENTS).group_by(_COHORT):
            _assign(home, own[PATIENT], cohort, folder)
        _register(home, _read_about(folder))


def _refuse_another_unit(home: RegistryHome, intake: Intake) -> None:
    # An import that was removed counts only if a study or a removal may have rested on it.
    rows = home.database.run(
        "SELECT DISTINCT patient FROM imports WHERE columns != ? OR ? OR number <= "
        "(SELECT max(snapshot) FROM studies WHERE digest IN (SELECT study FROM begun)) "
        "OR stamp < (SELECT max(stamp) FROM removals WHERE stem != ?)",
        *(REMOVED, home.ledger.spent(EVERY_COHORT) != Charge(), EVERYONE),
    )
    used = {unit for row in rows for unit in json.loads(row[0])}
    columns = {key.removesuffix(DISPLACED) for key in intake.columns}
    if (new := intake.units - used) and (earlier := used & columns):
        raise EpsiloError(
            f"{intake.source}: Earlier files named their patients by {min(earlier)!r}, which is "
            f"here too. By {min(new)!r} they would count as new people. "
            f"Give --patient {min(earlier)}."
        )


def _assign(
    home: RegistryHome, patients: pl.Series, cohort: str, source: Source | Path
) -> tuple[pl.Series, int]:
    def refuse(patient: str) -> EpsiloError:
        readings, earlier = pl.concat(stems(pl.Series([patient]))).implode(), ""
        for number in range(1, latest_snapshot(home) + 1):
            known = read_stored(import_folder(home, number) / PATIENTS)[PATIENT]
            first, second = (reading.is_in(readings) for reading in stems(known))
            earlier = next((f", {own!r}," for own in known.filter(first | second)), earlier)
        return EpsiloError(
            f"{source}: Patient {patient!r} differs from an earlier one{earlier} only by leading "
            "zeros or '.0'. Export the identifiers as text, spelled as they were before."
        )

    return assign_cohorts(home, patients, cohort, refuse)


def list_imports(home: RegistryHome) -> list[Import]:
    """Return them oldest first, without those that were removed."""
    query = "SELECT number, dataset, cohort, columns FROM imports WHERE columns != ? ORDER BY 1"
    rows = home.database.run(query, REMOVED)
    return [Import(**dict(row) | {"columns": json.loads(row["columns"])}) for row in rows]


def count_rows(home: RegistryHome, number: int) -> int:
    """Return how many an import holds, from its files' footers."""
    path = folder = import_folder(home, number)
    try:
        read_metadata(path := folder / PATIENTS)
        return sum(read_metadata(path := piece).num_rows for piece in list_pieces(folder))
    except (OSError, ArrowException):
        raise EpsiloError(
            f"{path} is missing or damaged. Restore the home from a backup."
        ) from None


def latest_snapshot(home: RegistryHome) -> int:
    return home.database.run("SELECT ifnull(max(number), 0) FROM imports")[0][0]


def study_cohorts(home: RegistryHome, study: StudyFile, snapshot: int) -> list[str]:
    named = study.data.cohorts
    return [cohort for cohort in home.cohorts(snapshot) if named is None or cohort in named]


def missing_columns(home: RegistryHome, study: StudyFile, snapshot: int) -> list[str]:
    """Return the study's columns that no import of its data set declares."""
    headers = _imports(home, study, snapshot).values()
    return [
        name
        for name in study.columns
        if not any(header is None or column_key(name) in header for header in headers)
    ]


def read_snapshot(
    home: RegistryHome, study: StudyFile, snapshot: int, *, others: Sequence[str] = ()
) -> Reading:
    """Return the study's patients. A column that an import lacks is blank in its records."""
    keys = [*MARKS, *map(column_key, [*study.columns, *others])]
    cohorts = study_cohorts(home, study, snapshot)

    def read_pieces() -> Iterator[pl.DataFrame]:
        for number in _imports(home, study, snapshot):
            # A removal strikes this file last, so it lists everyone who is read below.
            patients = read_stored(import_folder(home, number) / PATIENTS)
            unwanted = patients[PATIENT].filter(~patients[_COHORT].is_in(cohorts)).implode()
            for path in list_pieces(import_folder(home, number)):
                records = read_stored(path, keys).filter(~pl.col(PATIENT).is_in(unwanted))
                yield records.with_columns(pl.col(PART) + (number << 32))

    return group_records(read_pieces(), study, others=others, folder=home.folder)


def _imports(home: RegistryHome, study: StudyFile, snapshot: int) -> dict[int, list[str] | None]:
    wanted = (own for own in list_imports(home) if own.dataset == study.data.dataset)
    return {own.number: own.columns for own in wanted if own.number <= snapshot}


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


def _read_about(folder: Path) -> _About:
    return validate(_About, json.loads((folder / _ABOUT).read_bytes()), source=folder / _ABOUT)


def write_stored(records: pl.DataFrame, path: Path) -> int:
    path.touch(0o600)
    with path.open("wb") as file:
        records.write_parquet(file, compression_level=1, statistics=False)
    return len(records)

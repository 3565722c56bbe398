"""A registry's records over the years. Imports are numbered, so a snapshot is just a number."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import polars as pl

from ..protocol.storage import is_there
from ..records.drafts import replacing, scratch_folder
from ..records.identifiers import stems
from ..records.intake import MARKS, PART, PATIENT, Intake
from ..records.mapping import Mapping
from ..records.naaccr import STAND_INS
from ..records.reading import Reading, group_records
from ..records.sources import Files, Source, as_source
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
from .home import RegistryHome
from .import_files import (
    COHORT,
    PATIENTS,
    About,
    import_folder,
    list_pieces,
    read_about,
    read_stored,
    write_about,
    write_piece,
    write_stored,
)
from .units import find_rivals, refuse_another_unit

REMOVED = "false"
"""What an import that was removed has in place of its columns."""


class _Destination(Frozen):
    dataset: Name
    cohort: Cohort
    patient: Column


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
    """As in `About`."""
    stamp: int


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
            witness.update(home)
            barred = home.barred()
        conceal, left_out, rivals = concealer(home), set[str](), set[str]()

        def admit(records: pl.DataFrame) -> pl.DataFrame:
            rivals.update(find_rivals(records, rivals))
            left_out.update(theirs := _find_barred(records[PATIENT], barred, conceal))
            return records.filter(~pl.col(PATIENT).is_in(theirs)) if theirs else records

        pieces = enumerate(map(admit, intake.read(mapped, usual, everything=True)))
        count = sum(map_ahead(lambda piece: write_piece(*piece, staged), pieces))
        about = About(
            dataset=to.dataset,
            cohort=to.cohort,
            units=tuple(sorted(intake.units)),
            rivals=tuple(sorted(rivals)),
            left_out=bool(left_out),
            columns=tuple(sorted(intake.columns)) if intake.headed else None,
            mapping=mapping,
            stamp=home.stamp(),
        )
        write_about(about, staged)
        patients = intake.patients.filter(~intake.patients.is_in(left_out))
        with home.database.transaction():
            recover_imports(home)
            refuse_another_unit(home, about, intake)
            cohorts, new = _assign(home, patients, to.cohort, source)
            write_stored(pl.DataFrame({PATIENT: patients, COHORT: cohorts}), staged / PATIENTS)
            with replacing(import_folder(home, _register(home, about))) as draft:
                staged.rename(draft)
    kept = source.mapping is None and mapping != Mapping()
    skipped = [str(path) for path in intake.source.skipped]
    return Added(
        count, len(patients), new, to.cohort, len(left_out), kept, intake.rejected, skipped
    )


def _find_barred(patients: pl.Series, barred: set[str], conceal: Callable[[str], str]) -> list[str]:
    distinct = patients.unique() if barred else patients.clear()
    pairs = zip(distinct, stems(distinct)[0], strict=True)
    return [patient for patient, stem in pairs if conceal(stem) in barred]


def _latest_mapping(home: RegistryHome, dataset: str) -> Mapping:
    with home.database.transaction():
        recover_imports(home)
    numbers = [own.number for own in list_imports(home) if own.dataset == dataset]
    return read_about(import_folder(home, numbers[-1])).mapping if numbers else Mapping()


def _register(home: RegistryHome, about: About) -> int:
    number, columns = latest_snapshot(home) + 1, json.dumps(about.columns)
    insert = "INSERT INTO imports VALUES (?, ?, ?, ?, ?)"
    home.database.run(insert, number, about.dataset, about.cohort, columns, about.stamp)
    return number


def recover_imports(home: RegistryHome) -> None:
    """Take back the imports that a restored ledger does not know. Call it in a transaction."""
    while is_there(folder := import_folder(home, latest_snapshot(home) + 1)):
        for (cohort,), own in read_stored(folder / PATIENTS).group_by(COHORT):
            assign_cohorts(home, own[PATIENT], cohort, refuse=None)  # it was accepted once
        _register(home, read_about(folder))


def _assign(
    home: RegistryHome, patients: pl.Series, cohort: str, source: Source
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
    query = "SELECT number, dataset, cohort, columns, stamp FROM imports WHERE columns != ?"
    rows = home.database.run(f"{query} ORDER BY number", REMOVED)
    return [Import(**dict(row) | {"columns": json.loads(row["columns"])}) for row in rows]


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
            unwanted = patients[PATIENT].filter(~patients[COHORT].is_in(cohorts)).implode()
            for path in list_pieces(import_folder(home, number)):
                records = read_stored(path, keys).filter(~pl.col(PATIENT).is_in(unwanted))
                yield records.with_columns(pl.col(PART) + (number << 32))

    return group_records(read_pieces(), study, others=others, folder=home.folder)


def _imports(home: RegistryHome, study: StudyFile, snapshot: int) -> dict[int, list[str] | None]:
    wanted = (own for own in list_imports(home) if own.dataset == study.data.dataset)
    return {own.number: own.columns for own in wanted if own.number <= snapshot}

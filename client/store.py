"""A registry's records over the years.

Each import is a numbered Parquet file, so a snapshot is just a number. Each patient stays for ever
in the cohort of their first import, remembered under a keyed hash of their identifier.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from ..records.identifiers import names_nobody, normalise, read_identifiers, stems
from ..records.reading import Reading, Rejection, group_records, reject_anonymous
from ..records.writing import replacing
from ..study.errors import EpsiloError
from ..study.frozen import Frozen
from ..study.schema import Cohort, Column, Name, StudyFile
from ..study.tables import Table, column_key, read_table
from ..study.validation import validate
from .home import RegistryHome

# A `column_key` has no spaces, so these clash with none.
_PATIENT, _COHORT, _ROW = "the patient", "the cohort", "the row"
_RECORD = "record"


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
    rejected: list[Rejection]


def add_records(
    home: RegistryHome,
    path: str | Path,
    *,
    dataset: str,
    patient: str = "patient_id",
    cohort: str | None = None,
) -> Added:
    """Import a file. A record replaces an earlier one of the same patient and `record`."""
    cohort = str(datetime.now(UTC).year) if cohort is None else cohort
    to = validate(_Destination, {"dataset": dataset, "cohort": cohort, "patient": patient})
    table = read_table(Path(path), [to.patient], everything=True)
    identifiers = read_identifiers(table, to.patient)
    anonymous = names_nobody(identifiers)
    columns = [name for name in table.columns.columns if name != to.patient]
    records = (
        table.columns.with_columns(identifiers.alias(_PATIENT), table.rows.alias(_ROW))
        .filter(~anonymous)
        .drop(to.patient)
    )
    if _RECORD in columns:
        records = records.with_columns(normalise(records[_RECORD]))
        _refuse_rivals(records, table.path)
    about = {"dataset": to.dataset, "cohort": to.cohort, "patient": column_key(to.patient)}
    with home.database.transaction():
        recover_imports(home)
        _refuse_another_unit(home, table.path, about["patient"], columns)
        cohorts, new = _assign_cohorts(home, records[_PATIENT].unique(), to.cohort, table.path)
        number = _register(home, latest_snapshot(home) + 1, about, columns)
        stored = records.join(cohorts, on=_PATIENT, maintain_order="left")
        _write(stored, home.subfolder("records") / f"{number}.parquet", about)
    rejected = reject_anonymous(table, to.patient, anonymous)
    return Added(len(records), len(cohorts), new, to.cohort, rejected)


def _register(home: RegistryHome, number: int, about: dict[str, str], columns: list[str]) -> int:
    values = number, about["dataset"], about["cohort"], about["patient"], json.dumps(columns)
    home.database.run("INSERT INTO imports VALUES (?, ?, ?, ?, ?)", *values)
    return number


def recover_imports(home: RegistryHome) -> None:
    """Take back the imports that a restored ledger does not know. Call it in a transaction."""
    while (path := home.subfolder("records") / f"{latest_snapshot(home) + 1}.parquet").exists():
        records = _read(path)
        for (cohort,), own in records.select(_PATIENT, _COHORT).unique().group_by(_COHORT):
            _assign_cohorts(home, own[_PATIENT], cohort, path)
        columns = records.drop(_PATIENT, _COHORT, _ROW).columns
        _register(home, int(path.stem), _read_about(path), columns)


def _refuse_another_unit(home: RegistryHome, path: Path, patient: str, columns: list[str]) -> None:
    used = {row[0] for row in home.database.run("SELECT DISTINCT patient FROM imports")}
    if patient not in used and (earlier := used.intersection(columns)):
        raise EpsiloError(
            f"{path}: Earlier files named their patients by {min(earlier)!r}, which this file has "
            f"too. By {patient!r} they would count as new people. Give --patient {min(earlier)}."
        )


def _refuse_rivals(records: pl.DataFrame, path: Path) -> None:
    named = records.filter(pl.col(_RECORD) != "")
    rivals = named.filter(pl.struct(_PATIENT, _RECORD).is_duplicated())
    rivals = rivals.unique(pl.exclude(_ROW), keep="first", maintain_order=True)
    rivals = rivals.filter(pl.struct(_PATIENT, _RECORD).is_duplicated()).sort(
        _PATIENT, _RECORD, _ROW
    )
    if len(rivals):
        raise EpsiloError(
            f"{path}, rows {rivals[_ROW][0]} and {rivals[_ROW][1]}: These differ but have one "
            f"patient and record, {rivals[_RECORD][0]!r}. Keep one, or give each its own record."
        )


def _assign_cohorts(
    home: RegistryHome, patients: pl.Series, cohort: str, path: Path
) -> tuple[pl.DataFrame, int]:
    """Return each patient's cohort, and how many patients are new."""

    def conceal(texts: pl.Series) -> list[str]:
        key = home.identity.cohort_key
        return [hashlib.blake2b(t.encode(), key=key, digest_size=16).hexdigest() for t in texts]

    first, second = map(conceal, stems(patients))
    query = "SELECT * FROM patients WHERE stem IN (SELECT value FROM json_each(?))"
    known = {row["stem"]: row for row in home.database.run(query, json.dumps([*{*first, *second}]))}
    cohorts, new = [], {}
    for patient, spelling, *readings in zip(
        patients, conceal(patients), first, second, strict=True
    ):
        rows = [known[reading] for reading in readings if reading in known]
        if not rows:
            new |= dict.fromkeys(readings, spelling)
        elif all(row["spelling"] != spelling for row in rows):
            raise EpsiloError(
                f"{path}: Patient {patient!r} differs from an earlier one only by leading zeros or "
                "'.0'. Export the identifiers as text, spelled as they were before."
            )
        cohorts.append(rows[0]["cohort"] if rows else cohort)
    entries = [(reading, spelling, cohort) for reading, spelling in sorted(new.items())]
    home.database.run_many("INSERT INTO patients VALUES (?, ?, ?)", entries)
    return pl.DataFrame([patients, pl.Series(_COHORT, cohorts, pl.String)]), len({*new.values()})


def remove_patient(home: RegistryHome, identifier: str) -> int:
    """Delete a patient's records from every import, and return how many. Their cohort stays."""
    wanted, removed = stems(normalise(pl.Series([identifier])))[0][0], 0
    with home.database.transaction():
        for path in sorted(home.subfolder("records").iterdir()):
            if path.name.startswith("."):  # left by an import that was killed
                path.unlink()
            elif (theirs := stems(_read(path, [_PATIENT])[_PATIENT])[0] == wanted).any():
                _write(_read(path).filter(~theirs), path, _read_about(path))
                removed += int(theirs.sum())
        for cache in home.subfolder("cache").iterdir():
            shutil.rmtree(cache)
        home["removals"] = str(int(home["removals"]) + 1)  # a running service drops what it holds
    if not removed:
        raise EpsiloError(f"No record belongs to patient {identifier!r}. Check the identifier.")
    return removed


def latest_snapshot(home: RegistryHome) -> int:
    return home.database.run("SELECT ifnull(max(number), 0) FROM imports")[0][0]


def study_cohorts(home: RegistryHome, study: StudyFile, snapshot: int) -> list[str]:
    named = study.data.cohorts
    return [cohort for cohort in home.cohorts(snapshot) if named is None or cohort in named]


def missing_columns(home: RegistryHome, study: StudyFile, snapshot: int) -> list[str]:
    """Return the study's columns that no import of its data set has in its header."""
    declared = {
        column for columns in _imports(home, study, snapshot).values() for column in columns
    }
    return [name for name in _columns(study) if column_key(name) not in declared]


def read_snapshot(home: RegistryHome, study: StudyFile, snapshot: int) -> Reading:
    """Return the study's patients. A column that an import lacks is blank in its records."""
    keys = list(dict.fromkeys([_RECORD, *map(column_key, _columns(study))]))
    schema = dict.fromkeys([_PATIENT, _COHORT, *keys], pl.String) | {_ROW: pl.Int64}
    pieces = [pl.DataFrame(schema=schema)]
    for number, columns in _imports(home, study, snapshot).items():
        present = [_PATIENT, _COHORT, _ROW, *(key for key in keys if key in columns)]
        pieces.append(_read(home.folder / "records" / f"{number}.parquet", present))
    records = pl.concat(pieces, how="diagonal_relaxed").fill_null("")
    # Whether a record stands depends on its own patient's records alone.
    unnamed = pl.col(_RECORD) == ""
    identity = pl.struct(_PATIENT, _RECORD, *(pl.when(unnamed).then(key) for key in keys[1:]))
    wanted = pl.col(_COHORT).is_in(study_cohorts(home, study, snapshot))
    records = records.filter(identity.is_last_distinct() & wanted)
    columns = pl.DataFrame({name: records[column_key(name)] for name in _columns(study)})
    table = Table(home.folder, columns.with_columns(records[_PATIENT]), records[_ROW])
    return group_records(table, records[_PATIENT], study, patient_column=_PATIENT)


def _columns(study: StudyFile) -> list[str]:
    """A study does not say who a patient is, or a coordinator could make the report the unit."""
    return list(dict.fromkeys([study.data.text, *study.label_columns.values()]))


def _imports(home: RegistryHome, study: StudyFile, snapshot: int) -> dict[int, list[str]]:
    query = "SELECT number, columns FROM imports WHERE dataset = ? AND number <= ? ORDER BY 1"
    return {
        row[0]: json.loads(row[1]) for row in home.database.run(query, study.data.dataset, snapshot)
    }


def _read(path: Path, columns: list[str] | None = None) -> pl.DataFrame:
    with path.open("rb") as file:
        return pl.read_parquet(file, columns=columns)


def _read_about(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        return json.loads(pl.read_parquet_metadata(file)["epsilo"])


def _write(records: pl.DataFrame, path: Path, about: dict[str, str]) -> None:
    with replacing(path) as draft:
        draft.touch(0o600)
        with draft.open("wb") as file:
            records.write_parquet(file, metadata={"epsilo": json.dumps(about)})

"""Records on which a model is judged exactly. Nothing that is made from them leaves a registry."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from ..models.saved import Model
from ..records.filters import read_age
from ..records.patients import Indices, Patients, take_rows
from ..records.reading import Reading, read_records, refuse_unlabelled
from ..records.sources import Files, as_source
from ..records.texts import split_texts
from ..study.codes import UnreadableCode, label_key
from ..study.errors import EpsiloError
from ..study.names import column_key
from ..study.schema import StudyFile

USUAL_GROUPS = "registry", "sex", "race", "age"
UNKNOWN = "unknown"

_MOST_GROUPS = 250
_AGE_BANDS = {80: "80 and over", 65: "65 to 79", 50: "50 to 64", 0: "0 to 49"}
_SEXES = {"m": "male", "1": "male", "f": "female", "2": "female"}  # the digits are NAACCR's

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cases:
    patients: Patients
    traits: pl.DataFrame
    """The columns to group by, as typed, with a row for each record."""

    @classmethod
    def read(cls, files: Files, study: StudyFile, by: Sequence[str] | None = None) -> Self:
        """By default, group by those of `USUAL_GROUPS` that the files have."""
        source = as_source(files)
        reading = read_records(source, study, others=choose_groups(study, by), optional=by is None)
        reading.warn_of_unused(source)
        return cls.of(reading, source)

    @classmethod
    def of(cls, reading: Reading, source: object, records: Indices | None = None) -> Self:
        """`records` are whole patients, in order."""
        patients, traits = reading.patients, reading.others
        if records is not None:
            patients, traits = patients.select(records), take_rows(traits, records)
        if not (patients.labels >= 0).any():
            raise refuse_unlabelled(source)
        return cls(patients, traits)

    def unseen_by(self, *models: Model) -> Self:
        """Leave out the patients to whom a model was adapted, since they would flatter it."""
        if not (fitted := [own for model in models for own in model.fitted]):
            return self
        patients, owners = self.patients, self.patients.grouping.owners
        seen = np.unique(owners[np.isin(patients.hash_records(), fitted)])
        others = np.flatnonzero(~np.isin(owners, seen))
        if not (patients.labels[others] >= 0).any():
            raise EpsiloError(
                "The model was adapted to all of these labelled patients, so they cannot show how "
                "good it is. Give records that it has not seen."
            )
        if len(seen):
            _logger.warning(
                f"Patients left out, since the model was adapted to them: {len(seen):,}."
            )
        return type(self)(patients.select(others), take_rows(self.traits, others))

    @cached_property
    def sha256(self) -> str:
        """Of the records as they were read, whatever file they came in."""
        patients = self.patients
        digest = hashlib.sha256(patients.labels.tobytes() + patients.grouping.starts.tobytes())
        for frame in patients.inputs, patients.targets:
            digest.update(frame.write_ndjson().encode() if frame.width else b"")
        for texts in (patients.grouping.identifiers, *self.traits, *split_texts(patients.texts)):
            digest.update("\0".join([*texts, ""]).encode())
        return digest.hexdigest()

    @cached_property
    def groups(self) -> dict[str, dict[str, Indices]]:
        """For each column that says anything, the records of each of its groups."""
        groups = {column.name: dict(_divide(column)) for column in self.traits}
        return {name: own for name, own in groups.items() if own.keys() - {UNKNOWN}}

    def ages(self) -> np.ndarray | None:
        """NaN where it is unknown."""
        for column in self.traits:
            if column_key(column.name) == "age":
                ages = {typed: _read_age(typed) for typed in column.unique()}
                return column.replace_strict(ages, return_dtype=pl.Float64).to_numpy()


def choose_groups(study: StudyFile, by: Sequence[str] | None) -> list[str]:
    inputs = {column_key(study.data.patient), column_key(study.data.text)}
    if named := [name for name in by or () if column_key(name) in inputs | {""}]:
        raise EpsiloError(f"Cannot group by {named[0]!r}. Give a column like sex or registry.")
    names = USUAL_GROUPS if by is None else by
    return list({key: name for name in names if (key := column_key(name)) not in inputs}.values())


def _divide(column: pl.Series) -> Iterator[tuple[str, Indices]]:
    """Spellings that differ only in case or spacing are one group, named as it is first spelled."""
    typed, spellings = column.unique(maintain_order=True), {}
    names = {t: spellings.setdefault(label_key(n := _name(column.name, t)), n) for t in typed}
    if len(spellings) > _MOST_GROUPS:
        raise EpsiloError(
            f"Column {column.name!r} has {len(spellings):,} values, and the most is "
            f"{_MOST_GROUPS}. Group by another."
        )
    named = column.replace_strict(names, return_dtype=pl.String)
    for name in sorted(spellings.values(), key=lambda name: (name == UNKNOWN, name.casefold())):
        yield name, (named == name).arg_true().to_numpy().astype(np.int64)


def _name(column: str, typed: str) -> str:
    key = label_key(typed)
    if column_key(column) == "age":
        age = _read_age(typed)
        return next((band for least, band in _AGE_BANDS.items() if age >= least), UNKNOWN)
    if key in ("", UNKNOWN):
        return UNKNOWN
    return _SEXES.get(key, key) if column_key(column) == "sex" else " ".join(typed.split())


def _read_age(typed: str) -> float:
    try:
        return float(read_age(label_key(typed[:100])))
    except UnreadableCode:
        return np.nan

"""Keeps a registry to one column of patients. By another, each would count as a new person."""

from collections.abc import Collection

import polars as pl

from ..records.identifiers import names_nobody, normalise, stems
from ..records.intake import MARKS, PATIENT, Intake
from ..records.mapping import Mapping
from ..records.sources import DISPLACED
from ..study.errors import EpsiloError
from ..study.names import column_key
from .home import UNDONE, RegistryHome
from .import_files import About, import_folder, read_about

_COLUMN, _VALUE = "the column", "the value"
_GLANCE = 8  # records, which settle nearly every column
_IF_MISTAKEN = (
    "If the earlier choice was the mistake, and no study has begun, remove those imports and "
    "readmit anyone who was removed."
)


def find_rivals(records: pl.DataFrame, known: set[str]) -> set[str]:
    """Return `known`, and the keys of the other columns that do not just repeat the patient."""
    for rows in records.head(_GLANCE), records:
        if unsettled := [name for name in rows.columns if name not in MARKS and name not in known]:
            cells = rows.unpivot(unsettled, index=PATIENT, variable_name=_COLUMN, value_name=_VALUE)
            cells = cells.filter(pl.col(_VALUE) != "", pl.col(_VALUE) != pl.col(PATIENT))
            values = normalise(cells[_VALUE])
            differ = stems(values)[0] != stems(cells[PATIENT])[0]
            differ &= ~names_nobody(values) & (values != "na")
            known = known.union(cells[_COLUMN].filter(differ).unique())
    return known


def list_binding(home: RegistryHome) -> dict[int, About]:
    """Return, by number, the imports that have not been `UNDONE`."""
    rows = home.database.run("SELECT stamp FROM removals WHERE stem = ?", UNDONE)
    undone = {stamp for (stamp,) in rows}
    return {number: own for number, own in _list_all(home).items() if own.stamp not in undone}


def refuse_another_unit(home: RegistryHome, about: About, intake: Intake) -> None:
    """Refuse files whose column of patients is seen, in them or in earlier ones, to be another."""
    units = set(about.units)
    used = {unit for own in list_binding(home).values() for unit in own.units}
    suspects = intake.columns if units - used else about.rivals
    if earlier := (used & _as_exported(suspects, about.mapping)) - units:
        raise EpsiloError(
            f"{intake.source}: Earlier files named their patients by {min(earlier)!r}, which is "
            f"here too. By {min(units - used or units)!r} they would count as new people. "
            f"Give --patient {min(earlier)}. {_IF_MISTAKEN}"
        )
    for number, own in _list_all(home).items():  # one that was undone still showed what differs
        chosen = set(own.units)
        rivals = _as_exported(own.rivals, own.mapping) - chosen
        for ours, theirs in (units & rivals, used & chosen), (chosen & units - used, used & rivals):
            if ours and theirs:
                raise EpsiloError(
                    f"{intake.source}: Import {number} had {min(ours)!r} too, and it differed from "
                    f"{min(theirs)!r}, so these patients would count as new people. Give these "
                    f"files the column {min(theirs)!r}, and use that. {_IF_MISTAKEN}"
                )


def _list_all(home: RegistryHome) -> dict[int, About]:
    rows = home.database.run("SELECT number FROM imports")
    return {number: read_about(import_folder(home, number)) for (number,) in rows}


def _as_exported(keys: Collection[str], mapping: Mapping) -> set[str]:
    """Return `keys`, and those of the columns that `mapping` made them from."""
    own = {column_key(name) for key in keys for name in mapping.own_names(key)}
    return {key.removesuffix(DISPLACED) for key in keys} | own

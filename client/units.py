"""Keeps a registry to one column of patients. By another, each would count as a new person."""

from collections.abc import Iterable

import polars as pl

from ..records.identifiers import names_nobody, normalise, stems
from ..records.intake import MARKS, PATIENT, Intake
from ..records.sources import DISPLACED
from ..study.errors import EpsiloError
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
    undone = "SELECT stamp FROM removals WHERE stem = ?"
    rows = home.database.run(f"SELECT number FROM imports WHERE stamp NOT IN ({undone})", UNDONE)
    return {number: read_about(import_folder(home, number)) for (number,) in rows}


def refuse_another_unit(home: RegistryHome, about: About, intake: Intake) -> None:
    """Refuse files whose column of patients is seen, in them or in earlier ones, to be another."""
    binding, units = list_binding(home), set(about.units)
    used = {unit for own in binding.values() for unit in own.units}
    suspects = intake.columns if units - used else about.rivals
    if earlier := (used & _undisplace(suspects)) - units:
        raise EpsiloError(
            f"{intake.source}: Earlier files named their patients by {min(earlier)!r}, which is "
            f"here too. By {min(units - used or units)!r} they would count as new people. "
            f"Give --patient {min(earlier)}. {_IF_MISTAKEN}"
        )
    for number, own in binding.items():
        if rival := (units & _undisplace(own.rivals)).difference(own.units):
            raise EpsiloError(
                f"{intake.source}: Import {number} had {min(rival)!r} too, and named its patients "
                f"otherwise, so they would count as new people. Give these files the column "
                f"{min(own.units)!r}, and use that. {_IF_MISTAKEN}"
            )


def _undisplace(keys: Iterable[str]) -> set[str]:
    return {key.removesuffix(DISPLACED) for key in keys}

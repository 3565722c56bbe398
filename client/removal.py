"""Deletes a patient's records, or an import's. Cohorts stay, and so does a note of the removal."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from ..records.drafts import replacing
from ..records.identifiers import normalise, stems
from ..records.intake import PATIENT
from ..study.errors import EpsiloError
from . import witness
from .cohorts import concealer
from .home import RegistryHome
from .store import (
    PATIENTS,
    REMOVED,
    import_folder,
    latest_snapshot,
    list_imports,
    list_pieces,
    read_stored,
    recover_imports,
    write_stored,
)

_EVERYONE = "*"
"""Stands in a note for all the patients of one import."""


def remove_patient(home: RegistryHome, identifier: str) -> int:
    """Delete a patient's records from every import, and return how many."""
    stem = stems(normalise(pl.Series([identifier])))[0][0]
    with home.database.transaction():
        # Hidden names are of work that was killed. If it is still under way, it now fails whole.
        for folder in list(home.subfolder("records").glob(".*/")):
            shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.old")))
        recover_imports(home)
        removed = sum(_strike(folder, [stem]) for folder in home.subfolder("records").glob("*/"))
        _note(home, [(concealer(home)(stem), latest_snapshot(home))])
    witness.keep_up(home)
    if not removed:
        raise EpsiloError(f"No record belongs to patient {identifier!r}. Check the identifier.")
    return removed


def remove_import(home: RegistryHome, number: int) -> int:
    """Delete an import's records, and return how many. Those that they replaced stand again."""
    with home.database.transaction():
        if all(own.number != number for own in list_imports(home)):
            raise EpsiloError(f"No import has the number {number}. See `epsilo registry imports`.")
        removed = _empty(home, number)
        _note(home, [(_EVERYONE, number)])
    witness.keep_up(home)
    return removed


def remove_again(home: RegistryHome, removals: Sequence[tuple[str, int]]) -> None:
    """Repeat those of a witness's removals that a restored home has forgotten."""
    known = set(map(tuple, home.database.run("SELECT * FROM removals")))
    if forgotten := [removal for removal in removals if removal not in known]:
        conceal, latest = concealer(home), dict(sorted(forgotten))
        for folder in home.subfolder("records").glob("[!.]*/"):
            present = _list_stems(folder)
            _strike(folder, [s for s in present if latest.get(conceal(s), 0) >= int(folder.name)])
            if (_EVERYONE, int(folder.name)) in forgotten:
                _empty(home, int(folder.name))
        _note(home, forgotten)


def _empty(home: RegistryHome, number: int) -> int:
    home.database.run("UPDATE imports SET columns = ? WHERE number = ?", REMOVED, number)
    return _strike(folder := import_folder(home, number), _list_stems(folder))


def _list_stems(folder: Path) -> list[str]:
    return stems(read_stored(folder / PATIENTS)[PATIENT])[0].to_list()


def _strike(folder: Path, wanted: list[str]) -> int:
    """Return how many of an import's records have these stems, and delete them."""

    def strike(path: Path) -> int:
        if (theirs := stems(read_stored(path, [PATIENT])[PATIENT])[0].is_in(wanted)).any():
            with replacing(path) as draft:
                write_stored(read_stored(path).filter(~theirs), draft)
        return int(theirs.sum())

    for draft in folder.glob(".*"):
        draft.unlink()
    removed = sum(map(strike, list_pieces(folder)))
    strike(folder / PATIENTS)
    return removed


def _note(home: RegistryHome, removals: Sequence[tuple[str, int]]) -> None:
    for cache in home.subfolder("cache").iterdir():
        shutil.rmtree(cache)
    home.database.run_many("INSERT INTO removals VALUES (?, ?)", removals)

"""Deletes a patient's records, or an import's. Cohorts stay, and so does a note of the removal."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from ..privacy.charges import Charge
from ..privacy.ledger import EVERY_COHORT
from ..records.drafts import replacing
from ..records.identifiers import normalise, stems
from ..records.intake import PATIENT
from ..study.errors import EpsiloError
from . import witness
from .cohorts import concealer, forget_spellings
from .home import EVERYONE, READMITTED, UNDONE, RegistryHome
from .import_files import PATIENTS, import_folder, list_pieces, read_stored, write_stored
from .store import REMOVED, list_imports, recover_imports
from .units import list_binding


def remove_patient(home: RegistryHome, identifier: str) -> int:
    """Delete a patient's records from every import, and return how many."""
    stem = _stem(identifier)
    with home.database.transaction():
        # Hidden names are of work that was killed. If it is still under way, it now fails whole.
        for folder in list(home.subfolder("records").glob(".*/")):
            shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.old")))
        recover_imports(home)
        removed = sum(_strike(folder, [stem]) for folder in home.subfolder("records").glob("*/"))
        _note(home, [(concealer(home)(stem), home.stamp())])
    witness.keep_up(home)
    if not removed:
        raise EpsiloError(
            f"No record belongs to patient {identifier!r}, whom later imports will leave out. "
            "Check the identifier."
        )
    return removed


def readmit_patient(home: RegistryHome, identifier: str) -> bool:
    """Let later imports take a patient's records again. Return whether they were left out."""
    whom = concealer(home)(_stem(identifier))
    with home.database.transaction():
        if barred := whom in home.barred():
            _note(home, [(READMITTED + whom, home.stamp())])
            _undo_mistakes(home)
    witness.keep_up(home)
    return barred


def remove_import(home: RegistryHome, number: int) -> int:
    """Delete an import's records, and return how many. Those that they replaced stand again."""
    with home.database.transaction():
        stamps = {own.number: own.stamp for own in list_imports(home)}
        if number not in stamps:
            raise EpsiloError(f"No import has the number {number}. See `epsilo registry imports`.")
        removed = _empty(home, number)
        _free_spellings(home)
        _note(home, [(EVERYONE, stamps[number])])
        _undo_mistakes(home)
    witness.keep_up(home)
    return removed


def remove_again(home: RegistryHome, removals: Sequence[tuple[str, int]]) -> None:
    """Repeat those of a witness's removals that a restored home has forgotten."""
    if forgotten := set(removals).difference(witness.list_removals(home)):
        conceal, latest = concealer(home), dict(sorted(forgotten))
        for own in list_imports(home):
            present = _list_stems(folder := import_folder(home, own.number))
            _strike(folder, [stem for stem in present if latest.get(conceal(stem), 0) > own.stamp])
            if (EVERYONE, own.stamp) in forgotten:
                _empty(home, own.number)
        _note(home, sorted(forgotten))
        if not list_binding(home):  # or a study that this ledger has forgotten may have read them
            _free_spellings(home)


def _undo_mistakes(home: RegistryHome) -> None:
    """Note the removed imports that no study could read, and on which no patient's removal rests.

    It is decided now, since a later study says nothing about an import that was already gone.
    """
    if home.ledger.spent(EVERY_COHORT) != Charge():  # by studies that a restore has forgotten
        return
    barred, present = home.barred(), {own.number for own in list_imports(home)}
    read = "SELECT ifnull(max(snapshot), 0) FROM studies WHERE digest IN (SELECT study FROM begun)"
    struck = (
        "SELECT ifnull(max(stamp), 0) FROM removals JOIN patients USING (stem) "
        "WHERE stem IN (SELECT value FROM json_each(?))"
    )
    last_read = home.database.run(read)[0][0]
    last_struck = home.database.run(struck, json.dumps([*barred]))[0][0]
    mistakes = [
        (UNDONE, own.stamp)
        for number, own in list_binding(home).items()
        if number not in present and number > last_read
        if own.stamp > last_struck and not (own.left_out and barred)
    ]
    _note(home, mistakes)


def _empty(home: RegistryHome, number: int) -> int:
    home.database.run("UPDATE imports SET columns = ? WHERE number = ?", REMOVED, number)
    return _strike(folder := import_folder(home, number), _list_stems(folder))


def _free_spellings(home: RegistryHome) -> None:
    """The held-back split goes by the spelling, and must not be drawn again after a study."""
    if not list_imports(home) and home.ledger.total() == Charge():
        forget_spellings(home)


def _stem(identifier: str) -> str:
    return stems(normalise(pl.Series([identifier])))[0][0]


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

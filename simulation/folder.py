"""A sweep's folder, from which it can go on after any interruption.

`sweep.json` is its `Outline`. `runs/` has a record of each run, written after the run's model.
"""

import json
import shutil
from pathlib import Path

from pydantic import BaseModel

from ..records.drafts import replacing, require_unused
from ..study.errors import EpsiloError
from .outline import FORMAT, Entry, Finished, Outline

_OUTLINE = "sweep.json"


def require_free(folder: Path, *, resume: bool) -> None:
    """Refuse a folder that holds anything but a sweep to go on with."""
    if not (folder / _OUTLINE).is_file():
        require_unused(folder)
    elif not resume:
        raise EpsiloError(
            f"{folder}: This already holds a sweep. Add --resume to go on with it, or choose "
            "another name."
        )


def claim(folder: Path, outline: Outline) -> tuple[Outline, dict[str, Finished]]:
    """Store `outline`. Return it with the runs that are there, which must all be its own."""
    finished = {}
    if (folder / _OUTLINE).is_file():
        earlier, finished = read_folder(folder)
        wanted = {entry.fingerprint for entry in outline.entries}
        for entry in earlier.entries:
            if entry.fingerprint in finished and entry.fingerprint not in wanted:
                raise EpsiloError(
                    f"{folder}: Its run {entry.name} is not one of this sweep: "
                    f"{_tell_apart(earlier, outline)}. Choose another folder, or give "
                    f"what made it: {earlier.recipe.call}"
                )
        if finished and earlier.recipe.versions != outline.recipe.versions:
            outline = _note_upgrades(earlier, outline)
    _write(outline, folder / _OUTLINE)
    return outline, finished


def _note_upgrades(earlier: Outline, now: Outline) -> Outline:
    """List every version that has had a hand in the runs."""
    versions = {
        name: ", ".join(dict.fromkeys([*earlier.recipe.versions.get(name, own).split(", "), own]))
        for name, own in now.recipe.versions.items()
    }
    return now.model_copy(update={"recipe": now.recipe.model_copy(update={"versions": versions})})


def _tell_apart(earlier: Outline, now: Outline) -> str:
    if list(earlier.recipe.inputs.values()) != list(now.recipe.inputs.values()):
        return "the records have changed"
    if earlier.recipe.study != now.recipe.study:
        return "the study has changed"
    return "an option, or a file that the study names, has changed"


def store(folder: Path, entry: Entry, finished: Finished, model: dict[str, bytes]) -> None:
    if finished.model is not None:
        path = folder / "models" / finished.model
        with replacing(path) as draft:
            draft.mkdir(0o700)  # no guarantee protects it
            for name, content in model.items():
                (draft / Path(name).name).write_bytes(content)
            if path.is_dir():  # this same run's, which was stopped before its record was written
                shutil.rmtree(path)
    _write(finished, _record(folder, entry))


def read_folder(folder: Path) -> tuple[Outline, dict[str, Finished]]:
    """Return the outline, and the finished runs by their fingerprints."""
    if not (folder / _OUTLINE).is_file():
        raise EpsiloError(f"{folder}: No {_OUTLINE} is here. Give a folder that a sweep wrote.")
    outline = _read(Outline, folder / _OUTLINE, "Copy it again, or sweep into a new folder")
    return outline, {
        entry.fingerprint: _read(Finished, path, "Delete it, and --resume repeats its run")
        for entry in outline.entries
        if (path := _record(folder, entry)).exists()
    }


def _record(folder: Path, entry: Entry) -> Path:
    return folder / "runs" / f"{entry.fingerprint}.json"


def _write(content: BaseModel, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_text(content.model_dump_json(indent=1), encoding="utf-8")


def _read[M: BaseModel](model: type[M], path: Path, remedy: str) -> M:
    try:
        written = json.loads(path.read_bytes())
        if written["format"] > FORMAT:
            raise EpsiloError(f"{path}: A newer Epsilo wrote this. Upgrade to open it.")
        return model.model_validate(written)
    except OSError as error:
        raise EpsiloError(f"{path}: {error.strerror}. Check the file's permissions.") from None
    except ValueError, LookupError, TypeError:
        raise EpsiloError(f"{path}: This file is damaged. {remedy}.") from None

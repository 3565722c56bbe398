"""A home as one file: a plain ZIP archive, with a manifest that gives its format and its files."""

import json
import os
import shutil
import sqlite3
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Annotated

from pydantic import AfterValidator, AwareDatetime

from ..privacy.database import Database
from ..records.drafts import replacing, require_unused, scratch_folder
from ..study.errors import EpsiloError
from ..study.files import open_stored
from ..study.frozen import Frozen
from ..study.validation import validate
from .home import ACCOUNTS, LOCK, SECRET, UNSETTLED, Home, operator, prepare_folder
from .storage import is_there, require_lasting

FORMAT = 1

_MANIFEST = "epsilo-backup.json"
_LEFT_OUT = ("cache", "noise", "lost+found", LOCK, _MANIFEST)
_ANOTHER = "Copy it again, or use another backup."


def _check_name(name: str) -> str:
    # Windows reads a backslash or a colon as the start of another place.
    if any(part[:1] in ("", ".") for part in name.split("/")) or set(name) & set("\\:\0"):
        raise ValueError(f"{name!r:.80} is not a file of a home. Use another backup")
    return name


class Manifest(Frozen):
    format: int = FORMAT
    kind: str
    made: AwareDatetime
    files: tuple[Annotated[str, AfterValidator(_check_name)], ...]


def back_up(home: Home, out: str | Path, *, by: str | None = None) -> Manifest:
    """Write all that a home holds, apart from its caches. Its service may be running."""
    require_unused(out := Path(out))
    require_lasting(out)
    if out.resolve().is_relative_to(home.folder.resolve()):
        raise EpsiloError(f"{out}: This would be lost with the home. Choose a place outside it.")
    made, others = datetime.now(UTC).replace(microsecond=0), home.OTHER_DATABASES
    names = [home.DATABASE, *(name for name in others if is_there(home.folder / name))]
    home.log.verify()
    with scratch_folder(home.folder) as scratch, replacing(out) as draft:
        draft.touch(0o600)
        # Databases go first: a later file does no harm, and a missing one would.
        for name in names:
            with closing(Database(home.folder / name)) as database:
                database.copy_to(scratch / name)
        with closing(sqlite3.connect(scratch / home.DATABASE)) as marked, marked:
            marked.execute("INSERT INTO settings VALUES (?, '')", [UNSETTLED])
        with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
            for name in names:
                archive.write(scratch / name, name)
            for name in _list_files(home):
                try:
                    archive.write(home.folder / name, name)
                    names.append(name)
                except (FileNotFoundError, PermissionError) as error:
                    _allow_if_gone(error)
            contents = {"kind": home.KIND, "made": made, "files": names}
            manifest = validate(Manifest, contents, source=home.folder)
            archive.writestr(_MANIFEST, manifest.model_dump_json(indent=2))
    home["backed up"] = made.isoformat()
    home.log.append("backed up", by=operator(by))
    return manifest


def _allow_if_gone(error: OSError) -> None:
    """A running study deletes what it no longer needs."""
    if not isinstance(error, FileNotFoundError):
        raise EpsiloError(f"{error.filename}: {error.strerror}. Let the home's owner read it.")


def _list_files(home: Home) -> Iterator[str]:
    """Yield names in order, so an import's patients are read before a removal strikes them."""
    databases = home.DATABASE, *home.OTHER_DATABASES
    for parent, folders, files in os.walk(home.folder, onerror=_allow_if_gone, followlinks=True):
        place = Path(parent).relative_to(home.folder)
        for names in folders, files:
            names[:] = sorted(
                name
                for name in names
                if not name.startswith(".")  # unfinished work
                and (place.parts or not (name in _LEFT_OUT or name.startswith(databases)))
            )
        yield from ((place / name).as_posix() for name in files)


def restore[H: Home](
    kind: type[H], backup: str | Path | None, folder: str | Path, settle: Callable[[H], None]
) -> H:
    """Unpack a backup into a new or empty folder, which is no home until `settle` has passed.

    With no backup, settle the home that is there, which was copied back by other means.
    """
    folder = Path(folder)
    if backup is None:
        _settle(kind(folder, restoring=True), settle)
        return kind(folder)
    prepare_folder(folder)
    with scratch_folder(folder) as staged:
        _unpack(Path(backup), kind, staged)
        with _blaming(Path(backup), staged):
            home = kind(staged, restoring=True)
            home.log.verify()
        _settle(home, settle)
        for path in sorted(staged.iterdir(), key=lambda path: path.name == SECRET):
            if path.name != LOCK:
                with replacing(folder / path.name) as draft:
                    path.rename(draft)
    return kind(folder)


def _settle[H: Home](home: H, settle: Callable[[H], None]) -> None:
    with closing(home.database), home.locked(), home.database.transaction():
        settle(home)
        # An account may have been removed since, or its password changed.
        home.database.run("DELETE FROM settings WHERE key IN (?, ?)", UNSETTLED, ACCOUNTS)


@contextmanager
def _blaming(backup: Path, staged: Path) -> Iterator[None]:
    try:
        yield
    except (EpsiloError, IndexError, ValueError) as error:
        cause = str(error).replace(f"{staged}{os.sep}", "").replace(str(staged), "this")
        raise EpsiloError(f"{backup}: The home in it cannot be used. {cause}") from None


def _unpack(backup: Path, kind: type[Home], folder: Path) -> None:
    place = "its list of contents"
    with open_stored(backup) as file:
        try:
            archive = zipfile.ZipFile(file)
            _refuse_expansion(backup, archive.infolist())
            place = _MANIFEST
            manifest = _read_manifest(backup, archive.read(_MANIFEST), kind)
            for place in dict.fromkeys(manifest.files):
                with archive.open(place) as source:
                    _copy(source, folder, place)
        except zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError, OSError:
            raise EpsiloError(
                f"{backup}: Not a whole backup: {place} is damaged or missing. {_ANOTHER}"
            ) from None


def _refuse_expansion(backup: Path, entries: list[zipfile.ZipInfo]) -> None:
    compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in entries)
    if compressed or sum(entry.file_size for entry in entries) > backup.stat().st_size:
        raise EpsiloError(
            f"{backup}: This is compressed or damaged. Give the file just as `backup` wrote it."
        )


def _copy(source: IO[bytes], folder: Path, name: str) -> None:
    with replacing(folder / name) as draft:
        for parent in Path(name).parents:
            (folder / parent).chmod(0o700)
        draft.touch(0o600)
        with draft.open("wb") as target:
            shutil.copyfileobj(source, target)


def _read_manifest(backup: Path, text: bytes, kind: type[Home]) -> Manifest:
    match json.loads(text):
        case {"format": int(found)} if found > FORMAT:
            raise EpsiloError(f"{backup}: Its format is {found}, not {FORMAT}. Upgrade Epsilo.")
        case given:
            manifest = validate(Manifest, given, source=f"{backup}, {_MANIFEST}")
    if manifest.kind != kind.KIND:
        raise EpsiloError(
            f"{backup}: This is the backup of a {manifest.kind:.20}, not of a {kind.KIND}. "
            f"Use `epsilo {manifest.kind:.20} restore`."
        )
    return manifest

"""A home folder: one party's identity, database and log, readable by its owner alone."""

import getpass
import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import ClassVar, Self

from ..privacy.database import Database
from ..records.writing import replacing
from ..study.errors import EpsiloError
from . import log
from .identity import Identity

FORMAT = 1

_SCHEMA = "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);" + log.SCHEMA
_SECRET = "identity.key"


class Home:
    DATABASE: ClassVar[str]
    SCHEMA: ClassVar[str]
    MADE_BY: ClassVar[str]

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            secret = (self.folder / _SECRET).read_bytes()
        except OSError as error:
            raise EpsiloError(
                f"{error.filename}: {error.strerror}. Give the folder that `{self.MADE_BY}` made."
            ) from None
        if not (path := self.folder / self.DATABASE).exists():
            raise EpsiloError(
                f"{path} is missing, so nothing can be done. If `{self.MADE_BY}` made this folder, "
                "restore the file from a backup."
            )
        self.database = Database(path)
        if (found := self.database.run("PRAGMA user_version")[0][0]) != FORMAT:
            remedy = "Upgrade Epsilo" if found > FORMAT else "Restore it from a backup"
            raise EpsiloError(f"{path}: Its format is {found}, not {FORMAT}. {remedy}.")
        self.identity = Identity(self["name"], secret)
        if self.identity.member.fingerprint != self["fingerprint"]:
            raise EpsiloError(f"{path} belongs with another {_SECRET}. Restore the two together.")
        self.log = log.Log(self.database, self.identity)

    @classmethod
    def exists(cls, folder: Path) -> bool:
        return (folder / _SECRET).exists()

    @classmethod
    def create(cls, folder: Path, name: str, settings: Mapping[str, str]) -> Self:
        """Make a home in a new or empty folder."""
        if folder.exists() and (
            folder.is_file() or set(folder.glob("[!.]*")) - {folder / "lost+found"}
        ):
            raise EpsiloError(f"{folder}: This is already in use. Choose a new or empty folder.")
        secret = secrets.token_bytes(32)
        fingerprint = Identity(name, secret).member.fingerprint
        with replacing(folder / cls.DATABASE) as draft:
            folder.chmod(0o700)
            draft.touch(0o600)
            with closing(sqlite3.connect(draft)) as new, new:
                new.executescript(f"{_SCHEMA}{cls.SCHEMA} PRAGMA user_version = {FORMAT}")
                rows = {**settings, "name": name, "fingerprint": fingerprint}.items()
                new.executemany("INSERT INTO settings VALUES (?, ?)", rows)
        write_private(folder / _SECRET, secret)
        home = cls(folder)
        home.log.append("created", name=name, fingerprint=fingerprint, by=operator())
        return home

    def __getitem__(self, setting: str) -> str:
        return self.database.run("SELECT value FROM settings WHERE key = ?", setting)[0][0]

    def __setitem__(self, setting: str, value: str) -> None:
        self.database.run("INSERT OR REPLACE INTO settings VALUES (?, ?)", setting, value)

    def subfolder(self, name: str) -> Path:
        (folder := self.folder / name).mkdir(mode=0o700, exist_ok=True)
        return folder

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Be the one service that runs here. SQLite's lock is portable, and dies with us."""
        (path := self.folder / "service.lock").touch(0o600)
        with closing(sqlite3.connect(path, timeout=2)) as lock:
            try:
                lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                raise EpsiloError(f"{self.folder}: Another process is serving this home.") from None
            yield


def write_private(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(content)


def operator(named: str | None = None) -> str:
    """Return who is deciding, for the log."""
    try:
        return named or getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number with no name
        return "unnamed user"

"""A home folder: one party's identity, database and log, readable by its owner alone."""

import getpass
import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import ClassVar, Self

from ..privacy.database import Database
from ..records.drafts import clear_scratch, replacing
from ..study.errors import EpsiloError
from . import log
from .identity import Identity
from .storage import holding, is_there, require_lasting, require_locks

FORMAT = 1
SECRET, LOCK = "identity.key", "service.lock"
DATABASES = {"registry": "ledger.db", "coordinator": "coordinator.db"}
ACCOUNTS = "console accounts"
UNSETTLED = "unsettled"
"""A setting that only the copy of a database in a backup has."""

_SCHEMA = "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);" + log.SCHEMA


class Home:
    KIND: ClassVar[str]
    DATABASE: ClassVar[str]
    OTHER_DATABASES: ClassVar[tuple[str, ...]] = ()
    SCHEMA: ClassVar[str]
    MADE_BY: ClassVar[str]

    def __init__(self, folder: str | Path, *, restoring: bool = False) -> None:
        self.folder = Path(folder)
        try:
            secret = (self.folder / SECRET).read_bytes()
        except OSError as error:
            raise EpsiloError(
                f"{error.filename}: {error.strerror}. Give the folder that `{self.MADE_BY}` made."
            ) from None
        if not (path := self.folder / self.DATABASE).exists():
            for kind, name in DATABASES.items():
                if (self.folder / name).exists():
                    raise EpsiloError(f"{folder} is a {kind}'s home. Use `epsilo {kind}` on it.")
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
            raise EpsiloError(f"{path} belongs with another {SECRET}. Restore the two together.")
        if self.get(UNSETTLED) is not None and not restoring:
            raise EpsiloError(
                f"{path} was unpacked from a backup by hand, and may have forgotten something. "
                f"Run `epsilo {self.KIND} restore` on this home, with no backup."
            )
        self.log = log.Log(self.database, self.identity)

    @classmethod
    def exists(cls, folder: Path) -> bool:
        try:
            return is_there(folder / SECRET)
        except OSError as error:
            raise EpsiloError(f"{folder}: {error.strerror}. Run this as its owner.") from None

    @classmethod
    def create(cls, folder: Path, name: str, settings: Mapping[str, str]) -> Self:
        """Make a home in a new or empty folder."""
        prepare_folder(folder)
        secret = secrets.token_bytes(32)
        fingerprint = Identity(name, secret).member.fingerprint
        with replacing(folder / cls.DATABASE) as draft:
            draft.touch(0o600)
            with closing(sqlite3.connect(draft)) as new, new:
                new.executescript(f"{_SCHEMA}{cls.SCHEMA} PRAGMA user_version = {FORMAT}")
                rows = {**settings, "name": name, "fingerprint": fingerprint}.items()
                new.executemany("INSERT INTO settings VALUES (?, ?)", rows)
        write_private(folder / SECRET, secret)
        home = cls(folder)
        home.log.append("created", name=name, fingerprint=fingerprint, by=operator())
        return home

    def __getitem__(self, setting: str) -> str:
        return self.database.run("SELECT value FROM settings WHERE key = ?", setting)[0][0]

    def get(self, setting: str) -> str | None:
        row = self.database.first("SELECT value FROM settings WHERE key = ?", setting)
        return None if row is None else row[0]

    def __setitem__(self, setting: str, value: str) -> None:
        self.database.run("INSERT OR REPLACE INTO settings VALUES (?, ?)", setting, value)

    def subfolder(self, name: str) -> Path:
        (folder := self.folder / name).mkdir(mode=0o700, exist_ok=True)
        return folder

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Be the one service that runs here, if the storage is fit for it."""
        require_lasting(self.folder)
        require_locks(self.folder)
        with self.locked():
            yield

    def is_served(self) -> bool:
        """Return whether a service holds the lock."""
        if (path := self.folder / LOCK).exists():
            with closing(sqlite3.connect(path, timeout=0)) as lock:
                try:
                    lock.execute("PRAGMA user_version")
                except sqlite3.OperationalError:
                    return True
        return False

    def locked(self) -> AbstractContextManager[None]:
        """Keep any service out."""

        def refuse(cause: Exception) -> EpsiloError:
            busy = getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            reason = "Another process is serving this home" if busy else f"Cannot lock it: {cause}"
            return EpsiloError(f"{self.folder}: {reason}.")

        return holding(self.folder / LOCK, patience=2, refusal=refuse)


def prepare_folder(folder: Path) -> None:
    """Make a folder ready to become a home. It must be new or empty, and on fit storage."""
    require_lasting(folder)
    try:
        if folder.is_file() or set(folder.glob("[!.]*")) - {folder / "lost+found"}:
            raise EpsiloError(f"{folder}: This is already in use. Choose a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        clear_scratch(folder)  # a restore that was killed has left records there
    except OSError as error:
        raise EpsiloError(
            f"{folder}: Cannot make a home here: {error.strerror}. Choose a folder that this user "
            "may write to and owns."
        ) from None
    require_locks(folder)


def write_private(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(content)


def operator(named: str | None = None) -> str:
    """Return who is deciding, for the log."""
    try:
        return named or getpass.getuser()
    except OSError:  # a container may run under a number with no name
        return "unnamed user"

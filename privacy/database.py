"""Durable state in SQLite: what has been committed survives a kill or a power cut."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..study.errors import EpsiloError

_PATIENCE = 120  # seconds to wait for another process's transaction


class Database:
    """One connection, which threads may share. It never creates its file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self._explained():
            self._connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode=rw",
                uri=True,
                timeout=_PATIENCE,
                isolation_level=None,
                check_same_thread=False,
            )
            self._connection.row_factory = sqlite3.Row
            # A write-ahead log is quicker, but fails between hosts, is missed by a copy of the
            # file, and before SQLite 3.51.3 could lose a commit when two processes wrote.
            # A spill would lock readers out until a long import commits.
            self._connection.executescript(
                "PRAGMA journal_mode = DELETE; PRAGMA synchronous = EXTRA; PRAGMA cache_spill = OFF"
            )

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def copy_to(self, path: Path) -> None:
        """Write a new file with all that was committed at one moment."""
        self.run("VACUUM INTO ?", str(path.absolute()))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Exclude every other writer. A transaction inside another is part of it."""
        with self._lock, self._explained():
            if self._connection.in_transaction:
                yield
                return
            self._connection.execute("BEGIN IMMEDIATE")
            with self._connection:  # commits, or rolls back
                yield

    def run(self, sql: str, *values: object) -> list[sqlite3.Row]:
        with self._lock, self._explained():
            return self._connection.execute(sql, values).fetchall()

    def first(self, sql: str, *values: object) -> sqlite3.Row | None:
        return next(iter(self.run(sql, *values)), None)

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction():
            self._connection.executemany(sql, rows)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise EpsiloError(
                f"{self.path}: {error}. Check the disk, or restore this file from a backup."
            ) from error

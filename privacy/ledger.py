"""What a registry has agreed to, and how much of it has been used."""

import sqlite3
from pathlib import Path

from .plan import Release
from .policy import Refusal, Refused

_SCHEMA = """
CREATE TABLE IF NOT EXISTS studies (digest TEXT PRIMARY KEY, proposal TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS progress (
    digest TEXT NOT NULL REFERENCES studies,
    statistic TEXT NOT NULL,
    last_step INTEGER NOT NULL,
    PRIMARY KEY (digest, statistic)
);
PRAGMA user_version = 1;
"""


class Ledger:
    def __init__(self, path: Path | None = None) -> None:
        """Open the ledger at `path`. Without one it lasts as long as this object."""
        self._database = sqlite3.connect(path or ":memory:")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def admit(self, digest: str, proposal: str) -> None:
        with self._database:
            self._database.execute(
                "INSERT OR IGNORE INTO studies VALUES (?, ?)", (digest, proposal)
            )

    def find(self, digest: str) -> str:
        """Return the proposal that was admitted under `digest`."""
        query = "SELECT proposal FROM studies WHERE digest = ?"
        if (row := self._database.execute(query, (digest,)).fetchone()) is None:
            raise Refused(Refusal.UNKNOWN_PLAN)
        return row[0]

    def charge(self, digest: str, release: Release, step: int) -> None:
        """Use up a step, with any skipped before it. No step can be used twice."""
        if not 0 <= step < release.steps:
            raise Refused(Refusal.OUTSIDE_PLAN)
        with self._database:
            changed = self._database.execute(
                """INSERT INTO progress VALUES (?, ?, ?) ON CONFLICT DO UPDATE
                SET last_step = excluded.last_step WHERE last_step < excluded.last_step""",
                (digest, release.statistic, step),
            ).rowcount
        if not changed:
            raise Refused(Refusal.STEP_USED)

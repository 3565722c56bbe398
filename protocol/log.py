"""The signed log. Each entry holds the hash of the one before, so none can be changed or cut out.

Nothing in it is computed from records, other than the digests of shares that were released.
"""

from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import JsonValue

from ..privacy.database import Database
from ..study.errors import EpsiloError
from ..study.frozen import Frozen
from .identity import Identity, digest

SCHEMA = """
CREATE TABLE log (sequence INTEGER PRIMARY KEY, entry TEXT NOT NULL, signature TEXT NOT NULL);
"""

_BEFORE_THE_FIRST = "0" * 64


class Entry(Frozen):
    sequence: int
    time: str
    event: str
    details: dict[str, JsonValue]
    previous: str


@dataclass(frozen=True)
class Log:
    database: Database
    identity: Identity

    def append(self, event: str, after: int = 0, /, **details: JsonValue) -> None:
        """Add an entry, numbered past `after`. Call it in the transaction that it describes."""
        with self.database.transaction():
            last, previous = self.head()
            entry = Entry(
                sequence=max(last, after) + 1,
                time=datetime.now(UTC).isoformat(timespec="seconds"),
                event=event,
                details=details,
                previous=previous,
            )
            text = entry.model_dump_json()
            signature = self.identity.sign("log", text)
            self.database.run("INSERT INTO log VALUES (?, ?, ?)", entry.sequence, text, signature)

    def head(self) -> tuple[int, str]:
        """Return the last entry's number and hash."""
        last = self.database.first("SELECT * FROM log ORDER BY sequence DESC LIMIT 1")
        return (
            (last["sequence"], digest(last["entry"].encode())) if last else (0, _BEFORE_THE_FIRST)
        )

    def holds(self, sequence: int, hash: str) -> bool:
        row = self.database.first("SELECT entry FROM log WHERE sequence = ?", sequence)
        return row is not None and digest(row["entry"].encode()) == hash

    def verify(self) -> list[Entry]:
        """Return every entry, having checked each signature and link."""
        entries, previous = [], _BEFORE_THE_FIRST
        for sequence, text, signature in self.database.run("SELECT * FROM log ORDER BY sequence"):
            signed = self.identity.member.signed("log", text, signature)
            entry = Entry.model_validate_json(text) if signed else None
            if entry is None or (entry.sequence, entry.previous) != (sequence, previous):
                raise EpsiloError(
                    f"{self.database.path}: The log was altered at or just before entry "
                    f"{sequence}. Keep the file as evidence, and compare it with a backup."
                )
            entries.append(entry)
            previous = digest(text.encode())
        return entries

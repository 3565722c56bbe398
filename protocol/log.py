"""The signed log. Each entry holds the hash of the one before, so none can be changed or cut out.

Nothing in it is computed from records, other than the digests of shares that were released.
"""

import heapq
import math
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import JsonValue, ValidationError

from ..privacy.database import Database
from ..study.errors import EpsiloError
from ..study.frozen import Frozen
from .identity import Identity, digest

# SQLite uses an index on an expression only where a query spells it the same.
_EVENT, _PROPOSAL, _STATISTIC = (
    f"iif(json_valid(entry), json_extract(entry, '$.{path}'), NULL)"
    for path in ("event", "details.proposal", "details.statistic")
)
SCHEMA = f"""
CREATE TABLE log (sequence INTEGER PRIMARY KEY, entry TEXT NOT NULL, signature TEXT NOT NULL);
CREATE INDEX log_by_event ON log ({_EVENT});
CREATE INDEX log_by_study ON log ({_EVENT}, {_PROPOSAL});
CREATE INDEX log_by_statistic ON log ({_EVENT}, {_PROPOSAL}, {_STATISTIC});
"""

_BEFORE_THE_FIRST = "0" * 64
_BATCH = 1000  # entries
_GIST = ("study", "registry", "account", "by", "statistic", "round", "number", "reason", "detail")


class Entry(Frozen):
    sequence: int
    time: str
    event: str
    details: dict[str, JsonValue]
    previous: str
    salt: str
    """An entry's hash is sent, and could otherwise be matched against guesses."""

    @property
    def timestamp(self) -> float:
        return datetime.fromisoformat(self.time).timestamp()

    @property
    def gist(self) -> dict[str, JsonValue]:
        """The details that a listing shows."""
        return {key: self.details[key] for key in _GIST if self.details.get(key) not in (None, "")}


@dataclass(frozen=True)
class Intact:
    entries: int
    head: str

    def __str__(self) -> str:
        return f"The log is intact: {self.entries:,} signed entries, ending in {self.head}."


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
                salt=secrets.token_hex(16),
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
        return [entry for entry, _ in self._check()]

    def attest(self) -> Intact:
        """Check as `verify` does, but keep no entry in memory."""
        count, head = 0, _BEFORE_THE_FIRST
        for _, hash in self._check():
            count, head = count + 1, hash
        return Intact(count, head)

    def _check(self) -> Iterator[tuple[Entry, str]]:
        previous = _BEFORE_THE_FIRST
        for sequence, text, signature in self.stored():
            signed = self.identity.member.signed("log", text, signature)
            entry = Entry.model_validate_json(text) if signed else None
            if entry is None or (entry.sequence, entry.previous) != (sequence, previous):
                raise self._altered(sequence)
            yield entry, (previous := digest(text.encode()))

    def stored(self) -> Iterator[tuple[int, str, str]]:
        """Yield each entry's number, signed text and signature, oldest first."""
        query, last = "SELECT * FROM log WHERE sequence > ? ORDER BY sequence LIMIT ?", -math.inf
        while rows := self.database.run(query, last, _BATCH):
            yield from ((sequence, text, signature) for sequence, text, signature in rows)
            last = rows[-1]["sequence"]

    def events(self) -> list[str]:
        """Return the kinds of event that have been logged."""
        query, events = f"SELECT {_EVENT} FROM log WHERE {_EVENT} > ? ORDER BY 1 LIMIT 1", [""]
        while row := self.database.first(query, events[-1]):
            events.append(row[0])
        return events[1:]

    def latest(
        self,
        events: Iterable[str],
        *,
        proposal: str | None = None,
        statistic: str | None = None,
        before: float = math.inf,
        limit: int = 1,
    ) -> list[Entry]:
        """Return entries of these kinds, newest first, without checking their signatures."""
        rows = []
        for event in events:
            where, values = _match(event, proposal, statistic)
            query = f"SELECT sequence, entry FROM log WHERE {where} AND sequence < ?"
            rows += self.database.run(f"{query} ORDER BY 1 DESC LIMIT ?", *values, before, limit)
        return [self._read(*row) for row in heapq.nlargest(limit, rows, key=lambda row: row[0])]

    def count(
        self, event: str, *, proposal: str | None = None, statistic: str | None = None
    ) -> int:
        where, values = _match(event, proposal, statistic)
        return self.database.run(f"SELECT count(*) FROM log WHERE {where}", *values)[0][0]

    def _read(self, sequence: int, text: str) -> Entry:
        try:
            return Entry.model_validate_json(text)
        except ValidationError:
            raise self._altered(sequence) from None

    def _altered(self, sequence: int) -> EpsiloError:
        return EpsiloError(
            f"{self.database.path}: The log was altered at or just before entry {sequence}. Keep "
            "the file as evidence, and compare it with a backup."
        )


def _match(event: str, proposal: str | None, statistic: str | None) -> tuple[str, list[str]]:
    asked = {_EVENT: event, _PROPOSAL: proposal, _STATISTIC: statistic}
    given = {column: value for column, value in asked.items() if value is not None}
    return " AND ".join(f"{column} = ?" for column in given), list(given.values())

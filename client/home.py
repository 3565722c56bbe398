"""A registry's home: its policy, its pinned peers and its ledger."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..privacy import ledger
from ..privacy.policy import Policy
from ..protocol.home import DATABASES, Home, operator
from ..study.errors import EpsiloError
from ..study.validation import validate
from . import witness

QUALITY = "quality.db"

EVERYONE = "*"
"""Stands in a removal for all the patients of the import that has its stamp."""
UNDONE = "-"
"""Follows that if nothing rested on the import, whose column of patients then binds no other."""
READMITTED = "+"
"""Precedes a patient's hash in the note that ends their removal."""

_SCHEMA = """
CREATE TABLE pins (fingerprint TEXT PRIMARY KEY);
CREATE TABLE patients (
    stem TEXT PRIMARY KEY, spelling TEXT NOT NULL, cohort TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE imports (
    number INTEGER PRIMARY KEY, dataset TEXT NOT NULL, cohort TEXT NOT NULL,
    columns TEXT NOT NULL, stamp INTEGER NOT NULL
);
CREATE TABLE studies (
    digest TEXT PRIMARY KEY, name TEXT NOT NULL, proposal TEXT NOT NULL, state TEXT NOT NULL,
    refusal TEXT, snapshot INTEGER, rehearsed INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE removals (stem TEXT NOT NULL, stamp INTEGER NOT NULL);
CREATE TABLE restores (witness TEXT PRIMARY KEY);
"""


@dataclass(frozen=True)
class Budget:
    epsilon_spent: float
    """By the cohort that has spent the most."""
    epsilon_limit: float
    delta: float
    cohorts: dict[str, float]


class RegistryHome(Home):
    KIND = "registry"
    DATABASE = DATABASES[KIND]
    OTHER_DATABASES = (QUALITY,)
    SCHEMA = ledger.SCHEMA + _SCHEMA
    MADE_BY = "epsilo registry join"

    @classmethod
    def establish(cls, folder: Path, name: str, policy: Policy) -> RegistryHome:
        home = cls.create(folder, name, {"policy": policy.model_dump_json()})
        home.set_policy()
        return home

    @property
    def ledger(self) -> ledger.Ledger:
        return ledger.Ledger(self.database, before_use=lambda: witness.update(self))

    @contextmanager
    def occupied(self) -> Iterator[None]:
        with super().occupied():
            with self.database.transaction():
                witness.update(self)
            yield

    @property
    def policy(self) -> Policy:
        return Policy.model_validate_json(self["policy"])

    def set_policy(self, *, by: str | None = None, **changes: object) -> Policy:
        with self.database.transaction():
            self.put_policy(policy := validate(Policy, self.policy.model_dump() | changes), by=by)
        witness.keep_up(self)
        return policy

    def put_policy(self, policy: Policy, *, by: str | None) -> None:
        self["policy"] = policy.model_dump_json()
        self.log.append("policy", by=operator(by), **policy.model_dump())

    @property
    def pins(self) -> set[str]:
        """The fingerprints that the operator trusts, and this registry's own."""
        pinned = {row[0] for row in self.database.run("SELECT fingerprint FROM pins")}
        return pinned | {self.identity.member.fingerprint}

    def trust(self, typed: Iterable[str], *, remove: bool = False, by: str | None = None) -> None:
        fingerprints = [re.sub(r"[\s:\ufeff]", "", text).lower() for text in typed]
        for fingerprint in fingerprints:
            if not re.fullmatch(r"[0-9a-f]{64}", fingerprint):
                raise EpsiloError(
                    f"{fingerprint[:80]!r} is not a fingerprint, which has 64 hexadecimal digits. "
                    "Ask the peer for the output of `epsilo registry fingerprint`."
                )
        change = (
            "DELETE FROM pins WHERE fingerprint = ?"
            if remove
            else "INSERT OR IGNORE INTO pins VALUES (?)"
        )
        with self.database.transaction():
            for fingerprint in fingerprints:
                self.database.run(change, fingerprint)
                event = "unpinned" if remove else "pinned"
                self.log.append(event, fingerprint=fingerprint, by=operator(by))
            if remove:  # those approvals may have rested on the pin
                self.database.run(
                    "UPDATE studies SET state = 'pending', snapshot = NULL "
                    "WHERE state = 'approved' AND digest NOT IN (SELECT study FROM begun)"
                )
        witness.keep_up(self)

    @property
    def removals(self) -> int:
        """How many there have been. Whatever was read before the latest must be dropped."""
        return self.database.run("SELECT count(*) FROM removals")[0][0]

    def barred(self) -> set[str]:
        """Return the hashes of the patients whom imports leave out."""
        latest = dict(sorted(witness.list_removals(self)))
        hashes = filter(str.isalnum, latest)
        return {whom for whom in hashes if latest[whom] > latest.get(READMITTED + whom, 0)}

    def stamp(self) -> int:
        """Return a time later than every import and removal. Unlike a number, it is not reused."""
        query = "SELECT stamp FROM imports UNION SELECT stamp FROM removals ORDER BY 1 DESC LIMIT 1"
        return max([time.time_ns(), *(row[0] + 1 for row in self.database.run(query))])

    def cohorts(self, snapshot: int | None = None) -> list[str]:
        """Return the cohorts that imports have named, whether or not any patient is in them."""
        query = "SELECT DISTINCT cohort FROM imports WHERE number <= ifnull(?, number) ORDER BY 1"
        return [row[0] for row in self.database.run(query, snapshot)]

    def budget(self) -> Budget:
        policy = self.policy
        spent = {name: self.ledger.spent(name).epsilon(policy.delta) for name in self.cohorts()}
        floor = self.ledger.spent(ledger.EVERY_COHORT).epsilon(policy.delta)
        return Budget(max([floor, *spent.values()]), policy.max_epsilon, policy.delta, spent)

"""What each cohort of patients has spent, and which rounds have been used. Nothing is undone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .charges import Charge
from .database import Database
from .plan import Statistic
from .policy import Refusal, Refused

SCHEMA = """
CREATE TABLE charges (
    study TEXT NOT NULL, cohort TEXT NOT NULL, mu_squared REAL NOT NULL, slack REAL NOT NULL,
    PRIMARY KEY (study, cohort)
);
CREATE TABLE begun (study TEXT PRIMARY KEY, blueprint TEXT);
CREATE TABLE rounds (
    study TEXT NOT NULL, statistic TEXT NOT NULL, number INTEGER NOT NULL,
    request TEXT NOT NULL, share TEXT,
    PRIMARY KEY (study, statistic)
);
"""

EVERY_COHORT = "*"
"""An account that counts against all cohorts, present and future."""


@dataclass(frozen=True)
class Use:
    """One round of one release, as one request asks for it."""

    study: str
    statistic: Statistic
    number: int
    request: str


@dataclass(frozen=True)
class Ledger:
    """Call whatever checks and then changes it inside one transaction."""

    database: Database
    before_use: Callable[[], None] = lambda: None
    """Called before a round is used. If it raises, nothing is released."""

    def spent(self, cohort: str) -> Charge:
        query = "SELECT total(mu_squared), total(slack) FROM charges WHERE cohort IN (?, ?)"
        return Charge(*self.database.run(query, cohort, EVERY_COHORT)[0])

    def charges(self) -> dict[str, Charge]:
        """Return each study's charge, whichever cohorts it read."""
        query = "SELECT DISTINCT study, mu_squared, slack FROM charges ORDER BY study"
        return {study: Charge(*charge) for study, *charge in self.database.run(query)}

    def total(self) -> Charge:
        return sum(self.charges().values(), Charge())

    def has_begun(self, study: str) -> bool:
        return self.database.first("SELECT 1 FROM begun WHERE study = ?", study) is not None

    def reserve(self, study: str, cohorts: Sequence[str], charge: Charge) -> None:
        """A study that reads no cohort is listed too, since its masks must never be used again."""
        self.database.run("INSERT INTO begun VALUES (?, NULL)", study)
        self.database.run_many(
            "INSERT INTO charges VALUES (?, ?, ?, ?)",
            [(study, cohort, charge.mu_squared, charge.slack) for cohort in cohorts or [""]],
        )

    def pin_blueprint(self, study: str, blueprint: str) -> None:
        """Allow one shape of model. Trying many would show which fit in memory with the records."""
        pin = "UPDATE begun SET blueprint = ?2 WHERE study = ?1 AND blueprint ISNULL"
        self.database.run(pin, study, blueprint)
        if (
            self.database.run("SELECT blueprint FROM begun WHERE study = ?", study)[0][0]
            != blueprint
        ):
            raise Refused(Refusal.MALFORMED)

    def find_share(self, use: Use) -> str | None:
        """Return the digest of the share that this very request got, or None if it is new.

        Any other request for a used round is refused: fresh noise would be a second release, and
        the same noise on another input would cancel.
        """
        query = "SELECT * FROM rounds WHERE study = ? AND statistic = ?"
        last = self.database.first(query, use.study, use.statistic)
        if last is None or last["number"] < use.number:
            return None
        if last["request"] != use.request or last["share"] is None:
            raise Refused(Refusal.ROUND_USED)
        return last["share"]

    def use_up(self, use: Use, share: str) -> None:
        """Use a new round, and any that were skipped before it."""
        if self.find_share(use) is not None:
            raise Refused(Refusal.ROUND_USED)
        self.before_use()
        values = use.study, use.statistic, use.number, use.request, share
        self.database.run("INSERT OR REPLACE INTO rounds VALUES (?, ?, ?, ?, ?)", *values)

    def forget_shares(self, study: str) -> None:
        self.database.run("UPDATE rounds SET share = NULL WHERE study = ?", study)

    def needed_shares(self) -> set[str]:
        return {row[0] for row in self.database.run("SELECT share FROM rounds WHERE share NOTNULL")}

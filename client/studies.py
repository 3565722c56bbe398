"""The studies proposed to a registry, and the decisions on them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from numpy.typing import NDArray

from ..privacy.charges import Charge, Cost, state_cost
from ..privacy.mechanisms import list_plugins
from ..privacy.policy import Refusal, Refused
from ..protocol.home import operator
from ..protocol.messages import Proposal
from ..records.summary import Summary, summarise
from ..study import plugins
from ..study.errors import EpsiloError, suggest
from ..study.schema import Study
from .home import RegistryHome
from .store import latest_snapshot, list_imports, missing_columns, read_snapshot, study_cohorts
from .witness import last_forgot
from .workspace import Workspace

MAX_PENDING = 50

_SETTLING = 5  # seconds for which a newer study of the same name may still be on its way


@dataclass(frozen=True)
class Case:
    """One study as a registry knows it."""

    digest: str
    proposal: Proposal
    study: Study
    state: str
    """pending, approved, rejected, withdrawn, refused, finished, failed or cancelled."""
    refusal: Refusal | None
    snapshot: int
    """The one that approval pinned, or else the latest."""
    rehearsed: bool

    @property
    def is_open(self) -> bool:
        return self.state in ("pending", "approved")


@dataclass(frozen=True)
class Review:
    """What an operator sees before deciding. It stays at the registry."""

    case: Case
    cost: Cost
    epsilon_limit: float
    cohorts: dict[str, tuple[float, float]]
    """Each cohort's epsilon now, and after this study."""
    unpinned: list[str]


def find(home: RegistryHome, digest: str) -> Case | None:
    query = "SELECT state, refusal, snapshot, rehearsed FROM studies WHERE digest = ?"
    if (row := home.database.first(query, digest)) is None:
        return None
    state, refusal, snapshot, rehearsed = row
    proposal = _load_proposal(home, digest)
    assert proposal.study is not None
    snapshot = latest_snapshot(home) if snapshot is None else snapshot
    refusal = Refusal[refusal] if refusal else None
    return Case(digest, proposal, proposal.study, state, refusal, snapshot, bool(rehearsed))


@lru_cache(maxsize=8)
def _load_proposal(home: RegistryHome, digest: str) -> Proposal:
    text = home.database.run("SELECT proposal FROM studies WHERE digest = ?", digest)[0][0]
    return Proposal.model_validate_json(text)


def list_cases(home: RegistryHome) -> list[Case]:
    digests = [row[0] for row in home.database.run("SELECT digest FROM studies ORDER BY rowid")]
    return [case for digest in digests if (case := find(home, digest))]


def find_named(
    home: RegistryHome,
    name: str,
    *,
    wait: float = 0,
    on_wait: Callable[[str], None] = lambda text: None,
) -> Case:
    """Return the latest study of this name, waiting a while for it to be proposed."""
    start, query = time.monotonic(), "SELECT digest FROM studies WHERE name = ? ORDER BY rowid DESC"
    told = ""
    while True:
        row = home.database.first(query, name)
        case = find(home, row[0]) if row else None
        overdue = time.monotonic() - start >= (min(wait, _SETTLING) if case else wait)
        if case and (case.is_open or overdue):
            return case
        names = [row[0] for row in home.database.run("SELECT DISTINCT name FROM studies")]
        hint = suggest(name, names) if names else "Is `epsilo registry run` connected?"
        if overdue:
            raise EpsiloError(f"No study named {name!r} has been proposed here. {hint}")
        if not (case or told):
            on_wait(told := f"Waiting for the coordinator to propose {name!r}. {hint}")
        time.sleep(0.1)


def receive(home: RegistryHome, proposal: Proposal, frozen: NDArray | None) -> None:
    roster = proposal.roster
    if proposal.study is None:
        raise Refused(Refusal.MALFORMED)
    if home.identity.member not in roster or not all(member.is_genuine for member in roster):
        raise Refused(Refusal.ROSTER)
    with home.database.transaction():
        pending = home.database.run("SELECT count(*) FROM studies WHERE state = 'pending'")[0][0]
        if pending >= MAX_PENDING:
            raise Refused(Refusal.BUSY)
        Workspace(home, proposal.digest).receive(proposal.study, frozen)
        home.database.run(
            "INSERT INTO studies (digest, name, proposal, state) VALUES (?, ?, ?, 'pending')",
            *(proposal.digest, proposal.name, proposal.model_dump_json()),
        )
        home.log.append("proposed", **proposal.describe())


def screen(home: RegistryHome, case: Case) -> Charge:
    """Return the study's charge, or refuse it. No record has a say in this."""
    # A restored ledger may have forgotten this study, whose rounds would get the same masks again.
    # None begins before the time that it states, so an older one is all that can be such a study.
    if home.ledger.has_begun(case.digest) or case.proposal.created < last_forgot(home):
        raise Refused(Refusal.RESTORED)
    for kind, name in list_plugins(case.study):
        if name not in home.policy.plugins or not plugins.is_installed(kind, name):
            raise Refused(Refusal.PLUGIN)
    cohorts = study_cohorts(home, case.study, case.snapshot)
    charge = home.policy.check(case.proposal.plan, spent=[home.ledger.spent(c) for c in cohorts])
    if missing_columns(home, case.study, case.snapshot):
        raise Refused(Refusal.COLUMNS)
    return charge


def find_unpinned(home: RegistryHome, case: Case) -> list[str]:
    pins = home.pins
    return [member.name for member in case.proposal.roster if member.fingerprint not in pins]


def review(home: RegistryHome, case: Case) -> Review:
    """Describe a pending study, or say why it cannot be approved."""
    charge, policy = _require_approvable(home, case), home.policy
    accounts = {c: home.ledger.spent(c) for c in study_cohorts(home, case.study, case.snapshot)}
    return Review(
        case,
        state_cost(case.proposal.plan, delta=policy.delta),
        policy.max_epsilon,
        {
            cohort: (spent.epsilon(policy.delta), (spent + charge).epsilon(policy.delta))
            for cohort, spent in accounts.items()
        },
        find_unpinned(home, case),
    )


def summarise_records(home: RegistryHome, case: Case) -> Summary:
    """Read the records as the study would. The figures are exact, so they stay at the registry."""
    return summarise(case.study, read_snapshot(home, case.study, case.snapshot))


def approve(
    home: RegistryHome, case: Case, *, by: str | None = None, accept_unpinned: bool = False
) -> None:
    """Approve a pending study, on the snapshot in `case`. Nothing is charged until it begins."""
    with home.database.transaction():
        _require_approvable(home, case)
        if (unpinned := find_unpinned(home, case)) and not accept_unpinned:
            raise EpsiloError(
                f"Not pinned: {', '.join(unpinned)}. The coordinator could have invented them. Get "
                "each one's fingerprint from its operator, and run `epsilo registry trust`."
            )
        update = "UPDATE studies SET state = 'approved', snapshot = ? WHERE digest = ?"
        home.database.run(update, case.snapshot, case.digest)
        about = {"study": case.proposal.name, "proposal": case.digest}
        home.log.append("approved", **about, by=operator(by), unpinned=list(unpinned))


def _require_approvable(home: RegistryHome, case: Case) -> Charge:
    name, now = case.proposal.name, find(home, case.digest) or case
    if now.state != "pending":
        reason = f", because {explain(home, now, now.refusal)}" if now.refusal else ""
        raise EpsiloError(f"{name} awaits no decision: it is {now.state} at this registry{reason}.")
    try:
        return screen(home, case)
    except Refused as refused:
        reason = explain(home, case, refused.refusal)
        raise EpsiloError(f"This registry cannot approve {name}, because {reason}.") from None


def explain(home: RegistryHome, case: Case, refusal: Refusal) -> str:
    """Tell the operator more than the coordinator is told."""
    if refusal != Refusal.COLUMNS:
        return refusal
    dataset, held = case.study.data.dataset, {own.dataset for own in list_imports(home)}
    if dataset not in held:
        others = f", only {', '.join(map(repr, sorted(held)))}" if held else ""
        return f"it has no data set {dataset!r}{others}"
    if missing := ", ".join(map(repr, missing_columns(home, case.study, case.snapshot))):
        return f"its data set {dataset!r} lacks {missing}; a --mapping can rename your columns"
    return refusal


def close(
    home: RegistryHome, case: Case, state: str, refusal: Refusal | None = None, *, by: str
) -> bool:
    """End the registry's part in a study, if it is open. What has been charged stays charged."""
    with home.database.transaction():
        changed = home.database.run(
            "UPDATE studies SET state = ?, refusal = ? "
            "WHERE digest = ? AND state IN ('pending', 'approved') RETURNING 1",
            *(state, refusal and refusal.name, case.digest),
        )
        if changed:
            home.ledger.forget_shares(case.digest)
            home.log.append(
                state, study=case.proposal.name, proposal=case.digest, by=by, reason=refusal
            )
    Workspace(home, case.digest).clear()
    return bool(changed)


def decline(home: RegistryHome, case: Case, *, by: str | None = None) -> str:
    """Reject a pending study or withdraw from an approved one, and return its new state."""
    state, refusal = "withdrawn", Refusal.WITHDRAWN
    if case.state == "pending":
        state, refusal = "rejected", Refusal.REJECTED
    if not close(home, case, state, refusal, by=operator(by)):
        raise EpsiloError(f"{case.proposal.name} is already over here: it is {case.state}.")
    return state

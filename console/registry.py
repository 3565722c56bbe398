"""A registry's console: its budget, its decisions, and all that has left it."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

from prometheus_client import Metric
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..client import studies
from ..client.enrolment import read_credentials
from ..client.home import RegistryHome
from ..client.listing import Listing, list_studies
from ..client.service import Link
from ..client.shelf import model_folder
from ..client.store import missing_columns
from ..client.studies import Case
from ..privacy.charges import state_cost
from ..privacy.policy import Refusal
from ..protocol.certificates import load_certificate
from ..protocol.log import Entry
from ..records.summary import Summary
from ..study.errors import EpsiloError
from .logbook import Logbook, read_history, turn_to
from .metrics import count_studies, gauge, gauges
from .pages import Action, Done, Page, View, Visit
from .results import read_results, send_model
from .terms import explain_protection, list_terms

_STATES = (
    *("pending", "approved", "rejected", "withdrawn"),
    *("refused", "finished", "failed", "cancelled"),
)


@dataclass(frozen=True)
class Line:
    """A study in a list."""

    study: Listing
    proposal: Entry
    sent: int
    """Releases."""
    has_begun: bool


class RegistryConsole:
    ROLE: ClassVar[str] = "registry"
    PORT: ClassVar[int] = 8481

    def __init__(self, folder: Path, link: Link) -> None:
        # With a connection of its own, so that no page keeps the service from the ledger.
        self.home, self.link = RegistryHome(folder), link
        self._reading = threading.Lock()

    @property
    def is_working(self) -> bool:
        return self.link.is_working

    def routes(self) -> list[Page | Action]:
        study = "/studies/{digest}"
        return [
            Page("/", self._show_overview, tab="Overview"),
            Page(study, self._show_study),
            Page(f"{study}/records", self._show_records),
            Page(f"{study}/model", self._download_model),
            Page("/releases", self._show_releases, tab="What has left"),
            Page("/policy", self._show_policy, tab="Policy and peers"),
            Action(f"{study}/approve", self._approve, back=study),
            Action(f"{study}/decline", self._decline, back=study),
            Action("/policy/pin", self._pin, back="/policy"),
            *Logbook(self.home.log, self._name_studies).routes(),
        ]

    def _show_overview(self, visit: Visit) -> View:
        return View("registry/overview", budget=self.home.budget(), lines=self._list_lines())

    def _show_study(self, visit: Visit) -> View:
        home, case = self.home, self._find(visit)
        review, obstacle, plan = None, "", case.proposal.plan
        if case.state == "pending":
            try:
                review = studies.review(home, case)
            except EpsiloError as error:
                obstacle = str(error)
        model = model_folder(home, case.digest)
        lacking = case.refusal == Refusal.COLUMNS
        sent = {
            own.statistic: home.log.count("released", proposal=case.digest, statistic=own.statistic)
            for own in plan.releases
        }
        return View(
            "registry/study",
            case=case,
            review=review,
            obstacle=obstacle,
            cost=state_cost(plan, delta=home.policy.delta),
            missing=missing_columns(home, case.study, case.snapshot) if lacking else [],
            has_begun=home.ledger.has_begun(case.digest),
            unpinned=studies.find_unpinned(home, case),
            terms=list_terms(case.proposal),
            protection=explain_protection(plan),
            sent=sent,
            results=read_results(model) if model.exists() else None,
            history=read_history(home.log, case.digest),
        )

    def _show_records(self, visit: Visit) -> View:
        case = self._find(visit)
        with self._reading:  # it may take minutes, and as much memory as training
            summary = _summarise(self.home, case.digest, case.snapshot, self.home.removals)
        return View("registry/records", case=case, summary=summary)

    def _download_model(self, visit: Visit) -> Response:
        case = self._find(visit)
        return send_model(case.proposal.name, model_folder(self.home, case.digest))

    def _show_releases(self, visit: Visit) -> View:
        digest = visit.given.get("study")
        return View(
            "registry/releases",
            leaf=turn_to(self.home.log, visit, ["released"], digest),
            total=self.home.log.count("released", proposal=digest),
            chosen=digest,
            restored=self.home.log.latest(["restored"]),
            studies=self._name_studies(),
        )

    def _show_policy(self, visit: Visit) -> View:
        own = self.home.identity.member.fingerprint
        return View(
            "registry/policy",
            policy=self.home.policy,
            fingerprint=own,
            pins=sorted(self.home.pins - {own}),
            expires=self._find_expiry(),
        )

    def _approve(self, visit: Visit) -> Done:
        case = self._find(visit)
        if visit.field("snapshot") != str(case.snapshot):
            raise EpsiloError("Records were added while you read this. Review it again.")
        accepted = bool(visit.field("unpinned"))
        studies.approve(self.home, case, by=visit.by, accept_unpinned=accepted)
        return Done(f"{case.proposal.name} is approved.")

    def _decline(self, visit: Visit) -> Done:
        case = self._find(visit)
        return Done(f"{case.proposal.name} is {studies.decline(self.home, case, by=visit.by)}.")

    def _pin(self, visit: Visit) -> Done:
        self.home.trust([visit.field("fingerprint")], by=visit.by)
        return Done("The peer is pinned.")

    def collect(self) -> Iterator[Metric]:
        home, budget = self.home, self.home.budget()
        yield gauge("working", "Whether the service is working.", self.is_working)
        yield gauge("connected", "Whether the link to the coordinator is up.", self.link.connected)
        yield gauge("log_sequence", "The last entry of the signed log.", home.log.head()[0])
        yield gauge("releases", "Releases that have left.", home.log.count("released"))
        yield gauge("epsilon_limit", "The policy's limit.", budget.epsilon_limit)
        yield gauges("epsilon_spent", "What each cohort has spent.", "cohort", budget.cohorts)
        yield count_studies((study.state for study in list_studies(home)), _STATES)
        if expires := self._find_expiry():
            yield gauge("expiry_timestamp_seconds", "When the certificate ends.", expires)

    def _list_lines(self) -> list[Line]:
        """Newest first."""
        log, ledger = self.home.log, self.home.ledger
        return [
            Line(
                study,
                log.latest(["proposed"], proposal=study.digest)[0],
                log.count("released", proposal=study.digest),
                ledger.has_begun(study.digest),
            )
            for study in reversed(list_studies(self.home))
        ]

    def _name_studies(self) -> dict[str, str]:
        return {study.digest: study.name for study in list_studies(self.home)}

    def _find(self, visit: Visit) -> Case:
        if (case := studies.find(self.home, visit.given["digest"])) is None:
            raise HTTPException(404, "There is no such study.")
        return case

    def _find_expiry(self) -> float | None:
        try:
            certificate = load_certificate(read_credentials(self.home).certificate)
        except EpsiloError:  # it has not joined yet, or the certificate has ended
            return None
        return certificate.not_valid_after_utc.timestamp()


@lru_cache(maxsize=4)
def _summarise(home: RegistryHome, digest: str, snapshot: int, removals: int) -> Summary:
    """`snapshot` and `removals` say when the records have changed."""
    case = studies.find(home, digest)
    assert case is not None
    return studies.summarise_records(home, case)

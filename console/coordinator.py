"""The coordinator's console: its registries, its studies and their models."""

import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

from prometheus_client import Metric
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..privacy.charges import Charge
from ..protocol.messages import Proposal, Reply
from ..server import members, studies, submission
from ..server.home import CoordinatorHome
from ..server.members import Standing
from ..server.service import Pulse
from ..server.studies import OPEN, Status
from ..study.errors import EpsiloError
from . import uploads
from .downloads import attachment
from .logbook import Logbook, read_history
from .metrics import count_studies, gauge, gauges
from .outlook import Outlook, look_out
from .pages import Action, Done, Page, View, Visit
from .results import read_results, send_model
from .terms import list_terms

_RECENT = 5  # studies
_ABSURD = 1e6  # a registry may report any μ², and the accountant cannot take every one


class CoordinatorConsole:
    ROLE: ClassVar[str] = "coordinator"
    PORT: ClassVar[int] = 8480

    def __init__(self, folder: Path, pulse: Pulse) -> None:
        # With a connection of its own, so that no page keeps the service from the database.
        self.home, self._pulse = CoordinatorHome(folder), pulse

    @property
    def is_working(self) -> bool:
        return self._pulse.is_working

    def routes(self) -> list[Page | Action]:
        logbook = Logbook(self.home.log, lambda: {s.digest: s.name for s in self._studies()})
        return [
            Page("/", self._show_overview, tab="Overview"),
            Page("/studies", self._show_studies, tab="Studies"),
            Page("/studies/{digest}", self._show_study),
            Page("/studies/{digest}/model", self._download_model),
            Page("/registries", self._show_registries, tab="Registries"),
            Action("/studies", self._submit, back="/studies", most_bytes=uploads.MOST_BYTES),
            Action("/studies/{digest}/cancel", self._cancel, back="/studies/{digest}"),
            Action("/registries/invite", self._invite, back="/registries"),
            Action("/registries/revoke", self._revoke, back="/registries"),
            *logbook.routes(),
        ]

    def _show_overview(self, visit: Visit) -> View:
        standings, statuses = self._standings(), self._studies()
        under_way = [status for status in reversed(statuses) if status.state in OPEN]
        under_way.sort(key=lambda status: -OPEN.index(status.state))
        ended = [status for status in statuses if status.state not in OPEN][:_RECENT]
        return View(
            "coordinator/overview",
            under_way=self._look_out(under_way, standings),
            ended=self._look_out(ended, standings),
            **self._describe_registries(standings),
        )

    def _show_registries(self, visit: Visit) -> View:
        return View("coordinator/registries", **self._describe_registries(self._standings()))

    def _show_studies(self, visit: Visit) -> View:
        outlooks = self._look_out(self._studies(), self._standings())
        return View("coordinator/studies", outlooks=outlooks, most_bytes=uploads.MOST_BYTES)

    def _show_study(self, visit: Visit) -> View:
        status = self._find(visit)
        proposal = _read_proposal(studies.study_folder(self.home, status.digest))
        model = studies.model_folder(self.home, status) if status.state == "finished" else None
        return View(
            "coordinator/study",
            outlook=look_out(self.home.log, status, self._standings()),
            study=proposal.study,
            terms=list_terms(proposal),
            history=read_history(self.home.log, status.digest),
            results=read_results(model) if model and model.exists() else None,
        )

    def _download_model(self, visit: Visit) -> Response:
        if (status := self._find(visit)).state != "finished":
            raise HTTPException(404, f"{status.name} has no model: it is {status.state}.")
        return send_model(status.name, studies.model_folder(self.home, status))

    def _submit(self, visit: Visit) -> Done:
        if not isinstance(file := visit.form.get("study"), UploadFile) or not file.filename:
            raise EpsiloError("Choose a study file.")
        others = (own for own in visit.form.getlist("files") if isinstance(own, UploadFile))
        files = {own.filename: own.file for own in others if own.filename}
        study = uploads.read_upload(self.home, file.file, files)
        proposal = submission.submit(self.home, study, by=visit.by)
        notice = f"Submitted {proposal.name}. It starts once every member has approved it."
        return Done(notice, then=f"/studies/{proposal.digest}")

    def _cancel(self, visit: Visit) -> Done:
        studies.cancel(self.home, status := self._find(visit), by=visit.by)
        return Done(f"{status.name} is cancelled.")

    def _invite(self, visit: Visit) -> Response:
        name, days = visit.field("name"), visit.field("days")
        invitation = members.issue_invitation(self.home, name, days=days, by=visit.by)
        return attachment(f"{name}.invite", [invitation])

    def _revoke(self, visit: Visit) -> Done:
        members.revoke(self.home, name := visit.field("name"), by=visit.by)
        return Done(f"{name} is revoked.")

    def collect(self) -> Iterator[Metric]:
        listed, statuses = members.list_standings(self.home), self._studies()
        standings = [standing for standing in listed if standing.state in ("connected", "away")]
        yield gauge("working", "Whether the service is working.", self.is_working)
        yield gauge("log_sequence", "The last entry of the signed log.", self.home.log.head()[0])
        yield count_studies((s.state for s in statuses), (*OPEN, "finished", "failed", "cancelled"))
        under_way = self._look_out([s for s in statuses if s.state in OPEN], self._standings())
        awaited = {part.name for outlook in under_way for part in outlook.awaited}
        for name, meaning, read in (
            ("connected", "Whether it is connected.", lambda s: s.state == "connected"),
            ("awaited", "Whether a study waits for it.", lambda s: s.name in awaited),
            ("seen_timestamp_seconds", "When it was last connected.", lambda s: s.seen),
            ("expiry_timestamp_seconds", "When its certificate ends.", lambda s: s.expires),
        ):
            values = {standing.name: read(standing) for standing in standings}
            yield gauges(f"registry_{name}", meaning, "registry", values)
        for name, meaning, read in (
            ("round", "Rounds that are done.", lambda o: o.status.round),
            ("rounds", "Rounds that are planned.", lambda o: o.status.rounds),
            ("held_up", "Whether a member is away, at fault or late.", lambda o: o.is_held_up),
        ):
            values = {outlook.status.name: read(outlook) for outlook in under_way}
            yield gauges(f"study_{name}", meaning, "study", values)

    def _studies(self) -> list[Status]:
        """Newest first."""
        return studies.list_studies(self.home)[::-1]

    def _standings(self) -> dict[str, Standing]:
        return {standing.name: standing for standing in members.list_standings(self.home)}

    def _look_out(self, statuses: list[Status], standings: dict[str, Standing]) -> list[Outlook]:
        return [look_out(self.home.log, status, standings) for status in statuses]

    def _find(self, visit: Visit) -> Status:
        for status in self._studies():
            if status.digest == visit.given["digest"]:
                return status
        raise HTTPException(404, "There is no such study.")

    def _describe_registries(self, standings: dict[str, Standing]) -> dict[str, Any]:
        """A registry reports its charges but not its policy, so they are shown at our delta."""
        latest: Any = self.home.log.latest(["submitted"])
        delta = latest[0].details["plan"]["delta"] if latest else 1e-7
        replies = dict(map(tuple, self.home.database.run("SELECT identity, reply FROM witnesses")))
        spent = {
            member.name: _read_spend(replies[member.identity], delta)
            for member in members.enrolled(self.home).values()
            if member.identity in replies
        }
        return {"standings": list(standings.values()), "spent": spent, "delta": delta}


def _read_spend(reply: str, delta: float) -> float:
    head = Reply.model_validate_json(reply).answer.head
    assert head is not None
    return _state_epsilon(Charge(head.mu_squared, head.slack), delta)


@lru_cache(maxsize=1024)
def _state_epsilon(charge: Charge, delta: float) -> float:
    return math.inf if charge.mu_squared > _ABSURD else charge.epsilon(delta)


@lru_cache(maxsize=4)
def _read_proposal(folder: Path) -> Proposal:
    return Proposal.model_validate_json((folder / "proposal.json").read_bytes())

"""Turns a study into a proposal, and queues it."""

import math
import secrets
import shutil
from pathlib import Path

from ..models.design import require_usable
from ..models.inheritance import inherit
from ..privacy.calibration import plan_study
from ..protocol.frames import MAX_REQUEST_BODY
from ..protocol.home import operator, write_private
from ..protocol.identity import Member
from ..protocol.messages import Proposal
from ..study.errors import EpsiloError, suggest
from ..study.loading import load_study
from ..study.schema import Study
from .home import CoordinatorHome
from .members import enrolled
from .strategies import require_working
from .studies import OPEN, PUBLIC_WEIGHTS, list_studies, study_folder

_LARGEST = MAX_REQUEST_BODY // 2  # it comes back inside the finished model, with more


def submit(home: CoordinatorHome, study: Study | str | Path, *, by: str | None = None) -> Proposal:
    """Queue a study. The service proposes it to its registries, now or when it next runs."""
    study = study if isinstance(study, Study) else load_study(study)
    if math.isinf(study.privacy.epsilon):
        raise EpsiloError("privacy.epsilon: No registry trains without noise. Give a finite value.")
    roster = _choose_roster(study, {member.name: member for member in enrolled(home).values()})
    require_usable(study)
    require_working(study.training, len(roster))
    sent = study
    if inheritance := inherit(study):
        if not inheritance.is_protected:
            raise EpsiloError(
                f"model.start: {study.model.start} was simulated or adapted, so it could reveal "
                "patients. Start from a federation's model."
            )
        sent = study.starting_from(str(inheritance.ancestors[0]))
    proposal = Proposal(
        name=study.name,
        nonce=secrets.token_hex(32),
        plan=plan_study(study),
        roster=roster,
        quorum=study.federation.min_registries or len(roster),
        study=sent,
    )
    if len(text := proposal.model_dump_json().encode()) > _LARGEST:
        raise EpsiloError(f"With its attachments, a study has at most {_LARGEST:,} bytes.")
    with home.database.transaction():
        if any(other.name == study.name and other.state in OPEN for other in list_studies(home)):
            raise EpsiloError(f"{study.name} is already under way. Cancel it, or rename this one.")
        (folder := study_folder(home, proposal.digest)).mkdir(0o700)
        write_private(folder / "proposal.json", text)
        if study.attachments.weights is not None:
            write_private(folder / PUBLIC_WEIGHTS, study.attachments.weights)
        if study.model.start is not None:
            shutil.copytree(study.model.start, folder / "start")
        home.database.run(
            "INSERT INTO studies (digest, name, state, rounds) VALUES (?, ?, 'proposed', ?)",
            *(proposal.digest, study.name, study.training.rounds),
        )
        home.log.append("submitted", **proposal.describe(), by=operator(by))
    return proposal


def _choose_roster(study: Study, members: dict[str, Member]) -> tuple[Member, ...]:
    if not members:
        raise EpsiloError(
            "No registry has joined yet. Each needs an `epsilo coordinator invite`, and must run "
            "`epsilo registry join` with it."
        )
    names = dict.fromkeys(study.federation.registries or members)
    for name in names:
        if name not in members:
            raise EpsiloError(
                f"federation.registries: {name!r} is not enrolled. {suggest(name, members)}"
            )
    if (study.federation.min_registries or 0) > len(names):
        raise EpsiloError(f"federation.min_registries: The roster has {len(names)}. Lower it.")
    return tuple(members[name] for name in names)

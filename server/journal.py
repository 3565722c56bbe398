"""A study's progress on the coordinator's disk, from which it goes on after any crash."""

import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import safetensors
import safetensors.numpy

from ..evaluation.assessment import complete_model
from ..models.blueprint import Noised
from ..models.design import Design, design_coder
from ..models.inheritance import inherit
from ..models.saved import Packed, read_packed
from ..privacy.accounting import state_provenance
from ..protocol.messages import Proposal, Reply, Request, Round
from ..protocol.storage import is_there
from ..records.drafts import replacing
from ..study.coders import has_frozen_weights
from . import studies
from .descent import Descent
from .home import CoordinatorHome
from .job import Cancelled, Job, Progress, StudyFailed
from .members import enrolled

_logger = logging.getLogger(__name__)

_REPORTING = 0.5  # seconds between notes of progress
_ARRAYS = ("weights", "velocity")


class Interrupted(Exception):
    """The service is stopping. The study stays open."""


class DurableJournal:
    def __init__(
        self, home: CoordinatorHome, digest: str, stopping: threading.Event | None = None
    ) -> None:
        self._home, self._digest, self._stopping = home, digest, stopping or threading.Event()
        self._folder = studies.study_folder(home, digest)
        self._checkpoint = self._folder / "checkpoint.safetensors"
        self._proposal = Proposal.model_validate_json((self._folder / "proposal.json").read_bytes())
        assert self._proposal.study is not None
        public = self._folder / studies.PUBLIC_WEIGHTS
        weights = public.read_bytes() if public.exists() else None
        self._study = study = self._proposal.study.with_weights(weights)
        start = None if study.model.start is None else str(self._folder / "start")
        self._inheritance = inherit(study.starting_from(start))
        self._reported: tuple[Progress | None, float] = None, 0.0

    def job(self) -> Job:
        return Job(
            proposal=self._proposal,
            training=self._study.training,
            design=self._design,
            journal=self,
            frozen=self._study.attachments.weights
            if has_frozen_weights(self._study.model)
            else None,
            deadline=self._study.federation.deadline,
        )

    def _design(self, counts: Mapping[str, Noised]) -> Design:
        if self._inheritance is not None:
            return self._inheritance.design
        return design_coder(self._study, counts, seed=int(self._digest[:8], 16))

    def state(self) -> str:
        query = "SELECT state FROM studies WHERE digest = ?"
        return self._home.database.run(query, self._digest)[0][0]

    def restore(self) -> Descent | None:
        for draft in self._folder.glob(".checkpoint*"):  # left by a kill
            draft.unlink()
        if not is_there(self._checkpoint):
            return None
        with safetensors.safe_open(self._checkpoint, "numpy") as file:
            state = json.loads(file.metadata()["descent"])
            memory = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        arrays = {name: memory.pop(name) for name in _ARRAYS}
        return Descent(**state | arrays | {"roster": tuple(state["roster"]), "memory": memory})

    def save(self, descent: Descent) -> None:
        state = dict(vars(descent))
        arrays = {name: state.pop(name) for name in _ARRAYS} | state.pop("memory")
        with replacing(self._checkpoint) as draft:
            try:
                safetensors.numpy.save_file(arrays, draft, {"descent": json.dumps(state)})
            except safetensors.SafetensorError as error:  # which is how it reports a full disk
                raise OSError(error) from error
            draft.chmod(0o600)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Approved studies run in the order in which they were submitted."""
        database = self._home.database
        queue = "UPDATE studies SET state = 'queued' WHERE digest = ? AND state = 'proposed'"
        database.run(queue, self._digest)
        start = """UPDATE studies SET state = 'running' WHERE digest = ?1 AND digest = (
            SELECT digest FROM studies WHERE state IN ('running', 'queued')
            ORDER BY state = 'queued', number LIMIT 1
        ) RETURNING 1"""
        while not database.run(start, self._digest):
            self.report(Progress())
            time.sleep(0.2)
        _logger.info(f"{self._study.name} is running.")
        yield

    def revoked(self) -> set[str]:
        members = {member.name: member for member in enrolled(self._home).values()}
        return {name for name, own in self._proposal.members.items() if members.get(name) != own}

    def witness(self, registry: str) -> Reply | None:
        identity = self._proposal.members[registry].identity
        row = self._home.database.first("SELECT reply FROM witnesses WHERE identity = ?", identity)
        return Reply.model_validate_json(row[0]) if row else None

    def record(self, registry: str, request: Request, reply: Reply) -> None:
        """Keep the registry's latest head, and log each reply that has moved it."""
        home, answer = self._home, reply.answer
        with home.database.transaction():
            before = (witness := self.witness(registry)) and witness.answer.head
            moved = answer.head and (not before or answer.head.sequence > before.sequence)
            if moved:
                identity = self._proposal.members[registry].identity
                keep = "INSERT OR REPLACE INTO witnesses VALUES (?, ?)"
                home.database.run(keep, identity, reply.model_dump_json())
            if answer.head and before and answer.head.restores > before.restores:
                home.log.append("ledger restored", registry=registry)
                _logger.warning(f"{registry}'s ledger was an old copy, and has been repaired.")
            if moved or isinstance(request, Round):
                about = request.describe()
                home.log.append(
                    "reply", registry=registry, **about, **reply.model_dump(mode="json")
                )

    def leave_out(self, registry: str, reason: str) -> None:
        detail = f"{registry} was left out of a round: {reason}."
        with self._home.database.transaction():
            studies.remark(self._home, self._digest, detail)
            self._home.log.append(
                "left out", proposal=self._digest, registry=registry, reason=reason
            )
        _logger.warning(f"{self._study.name}: {detail}")

    def report(self, progress: Progress) -> None:
        database = self._home.database
        self.heed()
        if self.state() not in studies.OPEN:
            raise Cancelled
        last, when = self._reported
        if progress != last and time.monotonic() - when > _REPORTING:
            update = "UPDATE studies SET round = ?, awaited = ? WHERE digest = ?"
            database.run(update, progress.round, json.dumps(progress.awaited), self._digest)
            self._reported = progress, time.monotonic()

    def heed(self) -> None:
        if self._stopping.is_set():
            raise Interrupted

    def model(self) -> Packed | None:
        return read_packed(self._folder / "model") if self.state() == "finished" else None

    def finish(self, descent: Descent, quality: Noised | None) -> None:
        proposal = self._proposal
        provenance = state_provenance(
            proposal.plan,
            kind="federated",
            registries={member.name: member.fingerprint for member in proposal.roster},
            ancestors=self._inheritance.ancestors if self._inheritance else (),
        )
        model = complete_model(self._study, descent.blueprint, descent.weights, provenance, quality)
        if not (folder := self._folder / "model").exists():  # or a kill came just after
            model.save(folder)
        sha256 = read_packed(folder).sha256
        detail = f"{descent.lost} of {descent.round} rounds were lost." if descent.lost else ""
        if quality is None and "quality" in proposal.plan.by_statistic:
            detail += " The evaluation was lost, so the model codes nothing automatically."
        studies.close(self._home, self._digest, "finished", detail.strip(), model=sha256)
        self._checkpoint.unlink()
        _logger.info(f"{self._study.name} has finished.")

    def fail(self, failure: StudyFailed) -> None:
        studies.close(self._home, self._digest, "failed", str(failure))
        _logger.warning(f"{self._study.name} has failed. {failure}")

    def note_announced(self) -> None:
        self._home.database.run("UPDATE studies SET announced = 1 WHERE digest = ?", self._digest)

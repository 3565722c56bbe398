"""One study as the `ServerApp` sees it, and the journal that lets it go on after a crash."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from ..models.blueprint import Noised
from ..models.design import Design
from ..models.saved import Packed
from ..privacy.randomness import Keys, system_key
from ..protocol.messages import Proposal, Reply, Request
from ..study.errors import EpsiloError
from ..study.schema import Training
from .descent import Descent


class StudyFailed(EpsiloError):
    """The study cannot go on. The message names the registry and its reason."""


class Cancelled(Exception):
    pass


@dataclass(frozen=True)
class Progress:
    round: int = 0
    awaited: tuple[str, ...] = ()


class Journal(Protocol):
    def state(self) -> str:
        """Return one of `studies.OPEN`, or finished, failed or cancelled."""
        ...

    def restore(self) -> Descent | None: ...

    def save(self, descent: Descent) -> None: ...

    def turn(self) -> AbstractContextManager[object]:
        """Wait until no other study is training."""
        ...

    def revoked(self) -> set[str]: ...

    def witness(self, registry: str) -> Reply | None:
        """Return the registry's reply with the latest head."""

    def record(self, registry: str, request: Request, reply: Reply) -> None: ...

    def leave_out(self, registry: str, reason: str) -> None: ...

    def report(self, progress: Progress) -> None:
        """Called whenever the study waits. It may raise `Cancelled`."""

    def heed(self) -> None:
        """Called in a wait after the study is over. It may raise whatever stops the service."""

    def finish(self, descent: Descent, quality: Noised | None) -> None: ...

    def model(self) -> Packed | None:
        """Return a finished study's, for the registries."""

    def fail(self, failure: StudyFailed) -> None: ...

    def note_announced(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    proposal: Proposal
    training: Training
    design: Callable[[Mapping[str, Noised]], Design]
    journal: Journal
    frozen: bytes | None = None
    """Public weights that are not trained. Each registry gets them once, with the proposal."""
    deadline: float = float("inf")
    keys: Keys = system_key

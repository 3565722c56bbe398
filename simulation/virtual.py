"""Runs the real `ServerApp`, `ClientApp` and gate in one process, with seeded randomness."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NoReturn

from numpy.typing import NDArray

from ..client import app as client
from ..client.holdings import Holdings
from ..client.rounds import Engagement
from ..models.blueprint import Noised
from ..models.design import Design
from ..models.weights import Weights
from ..privacy.noise import Share
from ..privacy.parts import split
from ..privacy.plan import Part, Plan
from ..privacy.policy import Refusal, Refused
from ..privacy.randomness import Keys
from ..protocol.flower import BareGrid, ClientApp, Message, new_context, stamp
from ..protocol.identity import Identity
from ..protocol.messages import Ending, Inquiry, Proposal, Reply, Request, Round
from ..records.patients import Grouping, Indices
from ..server import app as server
from ..server.descent import Descent
from ..server.job import Job, Progress, StudyFailed
from ..study.schema import Study, Training


class InProcessGrid(BareGrid):
    """A `Grid` whose nodes are `ClientApp`s in this process."""

    def __init__(self, apps: Sequence[ClientApp]) -> None:
        super().__init__()
        self._apps = dict(enumerate(apps, start=2))
        self._replies: dict[str, Message] = {}
        self.bytes_sent = self.bytes_received = 0
        """By all of the nodes together."""

    def get_node_ids(self) -> Iterable[int]:
        return list(self._apps)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return [self._deliver(message) for message in messages]

    def take_replies(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(identifier) for identifier in message_ids]

    def _deliver(self, message: Message) -> str:
        identifier, node = stamp(message), message.metadata.dst_node_id
        reply = self._replies[identifier] = self._apps[node](message, new_context(node))
        self.bytes_received += _weigh(message)
        self.bytes_sent += _weigh(reply)
        return identifier


def _weigh(message: Message) -> int:
    records = message.content.values() if message.has_content() else ()
    return sum(record.count_bytes() for record in records)


@dataclass
class VirtualRegistry:
    """Approves at once and keeps no ledger, since one person holds all of the records."""

    engagement: Engagement
    leaves_at: int | None = None
    """The round of training from which it takes no more part."""
    _gone: bool = False

    @property
    def identity(self) -> Identity:
        return self.engagement.identity

    def head(self) -> None:
        return None

    def compare(self, witness: Reply) -> None:
        pass

    def consider(self, inquiry: Inquiry, frozen: NDArray | None) -> bool:
        if self._gone:
            raise Refused(Refusal.WITHDRAWN)
        return True

    def release(self, round: Round, weights: NDArray | None) -> Share:
        self._gone |= round.statistic == "gradients" and round.number == self.leaves_at
        if self._gone:
            raise Refused(Refusal.WITHDRAWN)
        return self.engagement.release(round, weights, charge=lambda share: share)

    def end(self, ending: Ending, weights: NDArray | None) -> bool:
        return True


@dataclass(frozen=True)
class Trained:
    blueprint: str
    weights: Weights
    quality: Noised | None
    rounds_lost: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


@dataclass
class Notebook:
    """A journal that keeps nothing but the result."""

    on_round: Callable[[], None] = lambda: None
    trained: Trained | None = None

    def state(self) -> str:
        return "finished" if self.trained else "proposed"

    def restore(self) -> None:
        return None

    def save(self, descent: Descent) -> None:
        if descent.round:
            self.on_round()

    def turn(self) -> AbstractContextManager[object]:
        return nullcontext()

    def revoked(self) -> set[str]:
        return set()

    def witness(self, registry: str) -> None:
        return None

    def record(self, registry: str, request: Request, reply: Reply) -> None:
        pass

    def leave_out(self, registry: str, reason: str) -> None:
        pass

    def report(self, progress: Progress) -> None:
        pass

    def heed(self) -> None:
        pass

    def finish(self, descent: Descent, quality: Noised | None) -> None:
        self.trained = Trained(descent.blueprint, descent.weights, quality, descent.lost)

    def model(self) -> None:
        return None

    def fail(self, failure: StudyFailed) -> None:
        raise failure

    def note_announced(self) -> None:
        pass


def seeded_keys(*seed: object) -> Keys:
    """Return keys that anyone who knows `seed` can repeat. They protect nobody."""
    counter = itertools.count()
    return lambda: hashlib.sha256(repr((seed, next(counter))).encode()).digest()


def split_alike(grouping: Grouping, held_back: float) -> dict[Part, Indices]:
    """Split with one key everywhere, so that every run and baseline trains on the same patients."""
    return split(grouping.identifiers, key=b"simulation", held_back=held_back)


def engage(
    registries: Mapping[str, Holdings],
    plan: Plan,
    study: Study | None,
    seed: int,
    *,
    may_leave: int = 0,
) -> list[Engagement]:
    """Return each registry's part in a proposal that names them all."""
    identities = [Identity(name) for name in registries]
    proposal = Proposal(
        name="simulation",
        nonce="0" * 64,
        plan=plan,
        roster=tuple(identity.member for identity in identities),
        quorum=len(identities) - may_leave,
        study=study,
    )
    return [
        Engagement(
            identity=identity,
            proposal=proposal,
            holdings=holdings,
            parts=split_alike(holdings.grouping, plan.held_back),
            keys=seeded_keys(seed, name),
            masks=False,
        )
        for identity, (name, holdings) in zip(identities, registries.items(), strict=True)
    ]


def federate(
    engagements: Sequence[Engagement],
    training: Training,
    design: Callable[[Mapping[str, Noised]], Design],
    *,
    seed: int,
    on_round: Callable[[], None] = lambda: None,
    departures: Mapping[str, int] | None = None,
) -> Trained:
    """Train one model across virtual registries, of which some may leave at a given round."""
    notebook = Notebook(on_round)
    job = Job(
        proposal=engagements[0].proposal,
        training=training,
        design=design,
        journal=notebook,
        keys=seeded_keys(seed),
    )
    leaves_at = (departures or {}).get
    grid = InProcessGrid(
        [host(VirtualRegistry(own, leaves_at(own.identity.member.name))) for own in engagements]
    )
    server.build_app(lambda grid, context: job)(grid, new_context())
    assert notebook.trained is not None
    return replace(notebook.trained, bytes_sent=grid.bytes_sent, bytes_received=grid.bytes_received)


def host(registry: client.Registry) -> ClientApp:
    """Return an app for `registry` whose faults reach the researcher, with their tracebacks."""

    def reraise(error: Exception) -> NoReturn:
        raise error

    return client.build_app(lambda context: registry, on_fault=reraise)

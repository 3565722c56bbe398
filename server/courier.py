"""Carries requests to registries by name over any Flower `Grid`, and checks what comes back."""

import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from numpy.typing import NDArray

from ..privacy.policy import Refusal
from ..protocol.flower import Array, Grid, Message
from ..protocol.identity import Member, digest
from ..protocol.messages import Challenge, Introduction, Reply, Request, pack, unpack
from .job import Job

_POLL = 0.05  # seconds
_RETRY = 1.0


@dataclass(frozen=True)
class Response:
    verdict: str
    """`yes`, `pending`, a `Refusal`, or what is wrong with the reply."""
    share: NDArray | None = None


_GARBLED = Response("its reply is malformed, or is not signed by it")


@dataclass
class _Errand:
    request: Request
    array: Array | None
    due: float
    message: str | None = None
    node: int = 0


class Reception:
    """Learns which registry each Flower node is."""

    def __init__(self, grid: Grid) -> None:
        self.cards: dict[int, Member] = {}
        self._grid = grid
        self._asked: dict[str, tuple[int, Challenge]] = {}
        self._due: dict[int, float] = {}

    def node_of(self, member: Member) -> int | None:
        """Return the node that last proved to be `member`."""
        return next((node for node in reversed(self.cards) if self.cards[node] == member), None)

    def refresh(self) -> None:
        known = {*self.cards, *(node for node, _ in self._asked.values())}
        for node in set(self._grid.get_node_ids()) - known:
            if time.monotonic() >= self._due.get(node, 0):
                challenge = Challenge(nonce=secrets.token_hex(32))
                for sent in self._grid.push_messages(
                    [Message(pack(challenge), node, challenge.KIND)]
                ):
                    self._asked[sent] = node, challenge
        for reply in self._grid.pull_messages(list(self._asked)) if self._asked else ():
            node, challenge = self._asked.pop(reply.metadata.reply_to_message_id)
            self._due[node] = time.monotonic() + _RETRY
            with suppress(ValueError):
                if (introduction := unpack(reply.content, Introduction)[0]).meets(challenge):
                    self.cards[node] = introduction.member


class Courier:
    """Holds at most one request for each registry, and repeats it until there is an answer."""

    def __init__(self, grid: Grid, job: Job) -> None:
        self._grid, self._job = grid, job
        self._reception = Reception(grid)
        self._errands: dict[str, _Errand] = {}
        self.faulty: set[str] = set()
        """Those whose last reply was an error."""

    def send(
        self, names: Iterable[str], request: Request, array: Array | None = None, delay: float = 0
    ) -> None:
        for name in names:
            self._errands[name] = _Errand(request, array, time.monotonic() + delay)

    def collect(self) -> dict[str, Response]:
        """Return the responses that have come, after a short wait if there are none."""
        start = time.monotonic()
        gone = self._errands.keys() & self._job.journal.revoked()
        if gone:
            self._errands = {name: e for name, e in self._errands.items() if name not in gone}
            return dict.fromkeys(gone, Response("it has been revoked"))
        self._dispatch()
        sent = {errand.message: name for name, errand in self._errands.items() if errand.message}
        responses = {}
        for message in self._grid.pull_messages(list(sent)) if sent else ():
            name = sent[message.metadata.reply_to_message_id]
            errand = self._errands.pop(name)
            self.faulty.discard(name)
            if not message.has_error():
                responses[name] = self._read(name, errand.request, message)
            elif message.error.reason == Refusal.MALFORMED:
                responses[name] = Response(Refusal.MALFORMED)
            else:  # a full disk or a lost node may come right, perhaps under a new number
                self._reception.cards.pop(errand.node, None)
                self.faulty.add(name)
                self.send([name], errand.request, errand.array, delay=_RETRY)
        if not responses:
            time.sleep(max(0, start + _POLL - time.monotonic()))
        return responses

    def is_expecting(self) -> bool:
        """Return whether a registry that is connected, and not faulty, has yet to answer."""
        nodes, members = set(self._grid.get_node_ids()), self._job.proposal.members
        known = {self._reception.node_of(members[n]) for n in self._errands.keys() - self.faulty}
        return bool(known & nodes)

    def _dispatch(self) -> None:
        """Send what is due, and again what went to a registry that now has another node."""
        now, members, reception = time.monotonic(), self._job.proposal.members, self._reception
        if any(
            now > errand.due + _RETRY or reception.node_of(members[name]) is None
            for name, errand in self._errands.items()
        ):
            reception.refresh()
        for name, errand in self._errands.items():
            node = reception.node_of(members[name])
            if (
                errand.due <= now
                and node is not None
                and (node != errand.node or not errand.message)
            ):
                witness = {"witness": self._job.journal.witness(name)}
                content = pack(errand.request.model_copy(update=witness), errand.array)
                message = Message(content, node, errand.request.KIND)
                errand.message = next(iter(self._grid.push_messages([message])), None)
                errand.node = node

    def _read(self, name: str, request: Request, message: Message) -> Response:
        try:
            reply, share = unpack(message.content, Reply)
        except ValueError:
            return _GARBLED
        answer = reply.answer
        if not (
            reply.is_from(self._job.proposal.members[name])
            and answer.request == request.digest
            and answer.share == (None if share is None else digest(share.data))
        ):
            return _GARBLED
        self._job.journal.record(name, request, reply)
        return Response(answer.verdict, share)

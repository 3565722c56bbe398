"""Flower's `Grid` at the coordinator: it holds each message until its registry has replied."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from .flower import BareGrid, Message, stamp

_WAIT = 0.2  # seconds


@dataclass
class Parcel:
    message: Message
    reply: Message | None = None


class Switchboard:
    """Joins any number of studies' grids to one line for each connected registry."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._answered = threading.Condition(self._lock)
        self._posted = defaultdict[int, threading.Condition](
            lambda: threading.Condition(self._lock)
        )
        self._parcels = defaultdict[int, dict[object, Parcel]](dict)
        """By node and then by sender, oldest first."""
        self._lines: dict[int, Callable[[], object]] = {}

    def connected(self) -> list[int]:
        with self._lock:
            return list(self._lines)

    def plug(self, node: int, hang_up: Callable[[], object]) -> None:
        """Take a node's new line. After a partition its old one may still seem alive."""
        with self._lock:
            self.cut(node)
            self._lines[node] = hang_up

    def unplug(self, node: int, hang_up: Callable[[], object]) -> None:
        with self._lock:
            if self._lines.get(node) == hang_up:
                del self._lines[node]

    def cut(self, node: int) -> None:
        with self._lock:
            if hang_up := self._lines.pop(node, None):
                hang_up()

    def post(self, sender: object, message: Message) -> None:
        """It replaces the sender's earlier message to that node."""
        with self._lock:
            self._parcels[node := message.metadata.dst_node_id].pop(sender, None)
            self._parcels[node][sender] = Parcel(message)
            self._posted[node].notify_all()

    def next_for(self, node: int) -> Parcel | None:
        """Return the node's oldest unanswered parcel, or None after a short wait."""

        def find() -> Parcel | None:
            return next((own for own in self._parcels[node].values() if own.reply is None), None)

        with self._lock:
            return self._posted[node].wait_for(find, timeout=5 * _WAIT)

    def answer(self, parcel: Parcel, reply: Message) -> None:
        with self._lock:
            parcel.reply = reply
            self._answered.notify_all()

    def collect(self, sender: object, wanted: Collection[str]) -> list[Message]:
        """Return the replies that have come, after a short wait if there are none."""

        def take() -> list[Message]:
            replies = []
            for parcels in self._parcels.values():
                own = parcels.get(sender)
                if own and own.reply is not None and own.message.metadata.message_id in wanted:
                    replies.append(own.reply)
                    del parcels[sender]
            return replies

        with self._lock:
            return self._answered.wait_for(take, timeout=_WAIT)

    def forget(self, sender: object) -> None:
        with self._lock:
            for parcels in self._parcels.values():
                parcels.pop(sender, None)


class LinkGrid(BareGrid):
    """One study's grid."""

    def __init__(self, switchboard: Switchboard) -> None:
        super().__init__()
        self._board = switchboard

    def get_node_ids(self) -> Iterable[int]:
        return self._board.connected()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        identifiers = []
        for message in messages:
            identifiers.append(stamp(message))
            self._board.post(self, message)
        return identifiers

    def take_replies(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._board.collect(self, set(message_ids))

    def close(self) -> None:
        self._board.forget(self)

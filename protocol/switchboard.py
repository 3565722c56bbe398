"""Flower's `Grid` at the coordinator: it holds each message until its registry has replied."""

import threading
from collections.abc import Callable, Iterable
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
        self.changed = threading.Condition()
        self.parcels: dict[tuple[object, int], Parcel] = {}
        """By grid and node, oldest first."""
        self._lines: dict[int, Callable[[], object]] = {}

    def connected(self) -> list[int]:
        with self.changed:
            return list(self._lines)

    def plug(self, node: int, hang_up: Callable[[], object]) -> None:
        """Take a node's new line. After a partition its old one may still seem alive."""
        with self.changed:
            self.cut(node)
            self._lines[node] = hang_up

    def unplug(self, node: int, hang_up: Callable[[], object]) -> None:
        with self.changed:
            if self._lines.get(node) == hang_up:
                del self._lines[node]

    def cut(self, node: int) -> None:
        with self.changed:
            if hang_up := self._lines.pop(node, None):
                hang_up()

    def next_for(self, node: int) -> Parcel | None:
        """Return the node's oldest unanswered parcel, or None after a short wait."""

        def find() -> Parcel | None:
            own = (parcel for (_, to), parcel in self.parcels.items() if to == node)
            return next((parcel for parcel in own if parcel.reply is None), None)

        with self.changed:
            return self.changed.wait_for(find, timeout=5 * _WAIT)

    def answer(self, parcel: Parcel, reply: Message) -> None:
        with self.changed:
            parcel.reply = reply
            self.changed.notify_all()


class LinkGrid(BareGrid):
    """One study's grid. A message to a node replaces this grid's earlier one to that node."""

    def __init__(self, switchboard: Switchboard) -> None:
        super().__init__()
        self._board = switchboard

    def get_node_ids(self) -> Iterable[int]:
        return self._board.connected()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        identifiers = []
        with self._board.changed:
            for message in messages:
                identifiers.append(stamp(message))
                self._board.parcels.pop(key := (self, message.metadata.dst_node_id), None)
                self._board.parcels[key] = Parcel(message)
            self._board.changed.notify_all()
        return identifiers

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Return the replies that have come, after a short wait if there are none."""
        wanted, parcels = set(message_ids), self._board.parcels

        def find() -> dict[tuple[object, int], Message]:
            return {
                key: parcel.reply
                for key, parcel in parcels.items()
                if parcel.reply is not None and parcel.message.metadata.message_id in wanted
            }

        with self._board.changed:
            replies = self._board.changed.wait_for(find, timeout=_WAIT)
            for key in replies:
                del parcels[key]
        return list(replies.values())

    def close(self) -> None:
        with self._board.changed:
            for key in [key for key in self._board.parcels if key[0] is self]:
                del self._board.parcels[key]

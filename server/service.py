"""The coordinator's service: it listens for registries, and conducts every open study."""

import ipaddress
import logging
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from ..protocol.certificates import host_of
from ..protocol.flower import new_context
from ..protocol.listener import listen
from ..protocol.switchboard import LinkGrid, Switchboard
from ..study.errors import EpsiloError
from ..study.validation import validate
from .app import build_app
from .home import CoordinatorHome, Endpoint
from .journal import DurableJournal, Interrupted
from .members import HEARTBEAT, Doorkeeper, enrolled, note_connected
from .studies import OPEN, remark

_logger = logging.getLogger(__name__)

_TICK = 0.2  # seconds
_AFTER_A_FAULT = 5.0
_STUCK = 60.0


@dataclass
class Pulse:
    """Lets another thread see that the service is listening, and tending its queue."""

    beat: float | None = None

    @property
    def is_working(self) -> bool:
        return self.beat is not None and time.monotonic() - self.beat < _STUCK


def serve(
    home: CoordinatorHome,
    *,
    listen_on: str | None = None,
    also: Sequence[str] = (),
    stopping: threading.Event | None = None,
    pulse: Pulse | None = None,
) -> None:
    """Run until `stopping` is set. `also` lists other names and addresses of this host."""
    stopping, pulse, board = stopping or threading.Event(), pulse or Pulse(), Switchboard()
    address = validate(
        Endpoint, {"address": listen_on or _default_listener(home["address"])}
    ).address
    if not all(host and host.isascii() for host in also):
        raise EpsiloError("also: Give host names in ASCII, or IP addresses.")
    conductors: dict[str, threading.Thread] = {}
    tried: dict[str, int] = {}
    presence = _Presence(home)
    with (
        home.occupied(),
        listen(
            address,
            hosts=[host_of(home["address"]), *also],
            authority=home.authority,
            doorkeeper=Doorkeeper(home),
            switchboard=board,
        ),
    ):
        _logger.info(f"Listening on {address}.", extra={"event": "listening"})
        try:
            while not stopping.wait(_TICK):
                pulse.beat = time.monotonic()
                with suppress(EpsiloError):  # the disk is full, as the studies will say
                    presence.update(board)
                query = "SELECT digest, state FROM studies WHERE NOT announced ORDER BY number"
                for digest, state in home.database.run(query):
                    busy = digest in conductors and conductors[digest].is_alive()
                    # A registry that was away when a study ended is told once it is back.
                    if not busy and (state in OPEN or tried.get(digest) != presence.arrivals):
                        tried[digest] = presence.arrivals
                        arguments = home, digest, board, stopping
                        conductors[digest] = threading.Thread(target=_conduct, args=arguments)
                        conductors[digest].start()
        finally:
            stopping.set()
            pulse.beat = None
            for conductor in conductors.values():
                conductor.join()
            with suppress(EpsiloError):
                note_connected(home, [])


def _default_listener(address: str) -> str:
    """Listen on every interface, unless the coordinator is known by a loopback address."""
    host = host_of(address)
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return address
    return f"[::]:{address.rpartition(':')[2]}"


def _conduct(
    home: CoordinatorHome, digest: str, board: Switchboard, stopping: threading.Event
) -> None:
    try:
        job = DurableJournal(home, digest, stopping).job()
        with closing(LinkGrid(board)) as grid:
            build_app(lambda grid, context: job)(grid, new_context())
    except Interrupted:
        pass
    except Exception as error:  # the study stays open, and goes on from its checkpoint
        trace = not isinstance(error, EpsiloError)
        _logger.error(f"A study is held up, and will try again: {error}", exc_info=trace)
        with suppress(EpsiloError):
            remark(home, digest, f"The coordinator met a fault, and tries again: {error}")
        stopping.wait(_AFTER_A_FAULT)


class _Presence:
    """Cuts off the revoked, and notes who is connected for `status` to read."""

    def __init__(self, home: CoordinatorHome) -> None:
        self._home, self._names, self._noted = home, set[str](), 0.0
        self.arrivals = 0

    def update(self, board: Switchboard) -> None:
        nodes = board.connected()  # before the members, lest a newcomer look revoked
        members = enrolled(self._home)
        for node in set(nodes) - members.keys():
            board.cut(node)
        names = {members[node].name for node in nodes if node in members}
        for name in sorted(names ^ self._names):
            state = "connected" if name in names else "away"
            _logger.info(f"{name} is {state}.", extra={"event": state, "registry": name})
        self.arrivals += len(names - self._names)
        changed, self._names = names != self._names, names
        if changed or time.time() - self._noted > HEARTBEAT:
            self._noted = time.time()
            note_connected(self._home, nodes)

"""The pages of the signed log, which both sides have."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from starlette.responses import Response

from ..protocol.log import Entry, Log
from .downloads import attachment
from .pages import Action, Done, Page, View, Visit

ROUTINE = ("reply", "released")
"""The events of every round. They would bury the decisions."""

_PAGE = 50  # entries


@dataclass(frozen=True)
class Leaf:
    """One page of entries, newest first."""

    entries: list[Entry]
    is_first: bool
    older: int | None
    """The `before` of the next page, if there is one."""


def turn_to(log: Log, visit: Visit, events: Iterable[str], proposal: str | None = None) -> Leaf:
    typed = visit.given.get("before", "")[:18]
    before = int(typed) if typed.isdecimal() else math.inf
    entries = log.latest(events, proposal=proposal, before=before, limit=_PAGE + 1)
    older = entries[_PAGE - 1].sequence if len(entries) > _PAGE else None
    return Leaf(entries[:_PAGE], before == math.inf, older)


def list_decisions(log: Log) -> list[str]:
    return [event for event in log.events() if event not in ROUTINE]


def read_history(log: Log, proposal: str) -> list[Entry]:
    return log.latest(list_decisions(log), proposal=proposal, limit=_PAGE)


@dataclass(frozen=True)
class Logbook:
    log: Log
    name_studies: Callable[[], Mapping[str, str]]
    """By digest."""

    def routes(self) -> list[Page | Action]:
        return [
            Page("/log", self._show, tab="Log"),
            Page("/log/download", self._download),
            Action("/log/verify", lambda visit: Done(str(self.log.attest())), back="/log"),
        ]

    def _show(self, visit: Visit) -> View:
        everything = visit.given.get("show") == "all"
        events = self.log.events() if everything else list_decisions(self.log)
        leaf = turn_to(self.log, visit, events)
        return View("log", leaf=leaf, everything=everything, studies=self.name_studies())

    def _download(self, visit: Visit) -> Response:
        return attachment(f"{self.log.identity.member.name}-log.jsonl", self._export())

    def _export(self) -> Iterator[bytes]:
        heading = {"format": 1, "signer": self.log.identity.member.model_dump()}
        yield f"{json.dumps(heading)}\n".encode()
        stored = self.log.stored()
        while batch := list(islice(stored, 1000)):
            lines = (json.dumps({"entry": text, "signature": own}) for _, text, own in batch)
            yield "".join(f"{line}\n" for line in lines).encode()

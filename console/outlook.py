"""Where a study stands: how far it is, when it may finish, and whom it waits for."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ..protocol.log import Log
from ..server.members import Standing
from ..server.studies import OPEN, Status

_RECENT = 600  # replies
_LATE = 5  # times the usual round
_PATIENCE = 30  # seconds


@dataclass(frozen=True)
class Part:
    """One member's part in a study."""

    name: str
    doing: str
    """approved, deciding, answered, working, away, fault, left out, refused, or nothing."""
    seen: float | None

    @property
    def is_awaited(self) -> bool:
        return self.doing in ("deciding", "working", "away", "fault")


@dataclass(frozen=True)
class Outlook:
    status: Status
    submitted: float
    parts: list[Part]
    pace: float | None = None
    """Seconds a round."""
    silent: float | None = None
    """Seconds since the last reply, if that is unusually long."""

    @property
    def is_open(self) -> bool:
        return self.status.state in OPEN

    @property
    def awaited(self) -> list[Part]:
        """Those in trouble first."""
        parts = [part for part in self.parts if part.is_awaited]
        return sorted(parts, key=lambda part: part.doing not in ("away", "fault"))

    @property
    def is_held_up(self) -> bool:
        troubled = any(part.doing in ("away", "fault") for part in self.parts)
        return self.status.state == "running" and (troubled or self.silent is not None)

    @property
    def remaining(self) -> float | None:
        """Seconds, if no member is in trouble."""
        return None if self.pace is None else self.pace * (self.status.rounds - self.status.round)


def look_out(log: Log, status: Status, standings: Mapping[str, Standing]) -> Outlook:
    (submission,) = log.latest(["submitted"], proposal=status.digest)
    roster = submission.details["roster"]
    assert isinstance(roster, dict)
    parts = [_find_part(status, standings[name]) for name in roster]
    if status.state != "running":
        return Outlook(status, submission.timestamp, parts)
    recent = max(_RECENT, 8 * len(parts))
    replies = log.latest(["reply"], proposal=status.digest, statistic="gradients", limit=recent)
    ends = {reply.details["number"]: reply.timestamp for reply in reversed(replies)}
    last = {reply.details["registry"]: reply.sequence for reply in reversed(replies)}
    out = {
        str(entry.details["registry"])
        for entry in log.latest(["left out"], proposal=status.digest, limit=_RECENT)
        if entry.sequence > last.get(entry.details["registry"], 0)
    }
    parts = [
        replace(p, doing="left out") if p.name in out and not p.is_awaited else p for p in parts
    ]
    pace = estimate_pace(list(ends.values())) if status.is_training else None
    silent = time.time() - replies[0].timestamp if replies else 0
    late = pace is not None and silent > max(_PATIENCE, _LATE * pace)
    return Outlook(status, submission.timestamp, parts, pace, silent if late else None)


def estimate_pace(ends: Sequence[float]) -> float | None:
    """Return the seconds that a round takes, given when the recent ones ended.

    An outage says little about the rounds to come, so a long gap is cut short. The log's times are
    whole seconds, so the median of quick rounds is zero, and only their mean is of use.
    """
    if len(gaps := [max(0, later - earlier) for earlier, later in pairwise(ends)]) < 2:
        return None
    longest = _LATE * max(1, statistics.median_low(gaps))
    return statistics.fmean(min(gap, longest) for gap in gaps) or None


def _find_part(status: Status, standing: Standing) -> Part:
    name, doing = standing.name, ""
    if status.state not in OPEN:
        doing = "refused" if status.detail.startswith(f"{name} refused") else ""
    elif status.state == "queued":
        doing = "approved"
    elif any(awaited.startswith(f"{name} (") for awaited in status.awaited):
        doing = "fault"
    elif status.state == "proposed":  # nobody is awaited until the service has asked
        doing = "deciding" if name in status.awaited or not status.awaited else "approved"
    else:
        doing = "working" if name in status.awaited else "answered"
    if doing in ("deciding", "working") and standing.state != "connected":
        doing = "away"
    return Part(name, doing, standing.seen)

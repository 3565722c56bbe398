"""Asks a study's registries for their approval and their releases, and bears with their faults."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..models.blueprint import Noised
from ..privacy.aggregation import Aggregator
from ..privacy.noise import Vector
from ..privacy.plan import COUNTS
from ..privacy.policy import Refusal
from ..protocol.flower import Array, Grid
from ..protocol.frames import MAX_REQUEST_ARRAY
from ..protocol.messages import Ending, Inquiry, Round, to_array
from .courier import Courier, Response
from .job import Job, Progress, StudyFailed

_ASK_AGAIN = 0.5  # seconds
_FAREWELL = 3.0


@dataclass(frozen=True)
class Outcome:
    total: Noised | None
    """None if the round is lost. It still counts against the plan."""
    failed: dict[str, str] = field(default_factory=dict)
    """The registries to leave out from now on, with the reasons."""
    read_each: Callable[[], dict[str, Vector]] = dict
    """With local noise, returns each registry's own noised sum."""


Asked = tuple[Round, Array | None]


def too_few(failed: dict[str, str]) -> StudyFailed:
    reasons = "; ".join(f"{name}: {reason}" for name, reason in failed.items())
    return StudyFailed(f"Too few registries are left. {reasons}.")


class Federation:
    def __init__(self, grid: Grid, job: Job) -> None:
        self._job, self._proposal = job, job.proposal
        self._courier = Courier(grid, job)
        self._inquiry = Inquiry(proposal=job.proposal.digest)
        self.returned: set[str] = set()
        """Registries that were left out and have since answered `recall`."""

    def await_approval(self, *, propose: bool) -> None:
        """Return once every member has said yes. One refusal ends the study.

        Propose only to those who cannot have begun. One whose ledger has forgotten the study would
        take it for new, and answer a round again under the same masks.
        """
        awaited = set(self._proposal.members)
        self._courier.send(awaited, self._inquiry)
        untold = set(awaited if propose else ())
        while awaited:
            self._report(0, awaited)
            for name, response in self._courier.collect().items():
                if response.verdict == "yes":
                    awaited.remove(name)
                elif response.verdict == "pending":
                    self._courier.send([name], self._inquiry, delay=_ASK_AGAIN)
                elif response.verdict == Refusal.UNKNOWN_PLAN and name in untold:
                    untold.remove(name)
                    whole = Inquiry(proposal=self._proposal.digest, text=self._proposal)
                    frozen = self._job.frozen
                    array = None if frozen is None else to_array(np.frombuffer(frozen, np.uint8))
                    self._courier.send([name], whole, array)
                else:
                    raise StudyFailed(f"{name} refused: {response.verdict}.")

    def _report(self, round: int, awaited: Iterable[str]) -> None:
        faulty = self._courier.faulty
        names = (f"{name} (it reports a fault)" if name in faulty else name for name in awaited)
        self._job.journal.report(Progress(round, tuple(sorted(names))))

    def recall(self, names: set[str]) -> None:
        self._courier.send(names, self._inquiry)

    def release(
        self,
        round: Round,
        weights: Array | None,
        *,
        size: int,
        at: int = 0,
        personal: Mapping[str, Asked] = {},
    ) -> Outcome:
        """Ask for a release of `size` coordinates after `at` rounds, and add up the shares.

        A registry in `personal` is asked that instead. Masks would not then cancel.
        """
        plan = self._proposal.plan
        release = plan.by_statistic[round.statistic]
        aggregator = Aggregator(plan=plan, release=release, registries=len(round.roster), size=size)
        for name in round.roster:
            self._courier.send([name], *personal.get(name, (round, weights)))
        responses = self._gather(round, at)
        shares, failed = {}, {}
        for name in round.roster:
            response = responses.get(name, Response("it missed the deadline"))
            if response.verdict == Refusal.ROUND_USED and round.statistic not in COUNTS:
                continue  # we have gone back in time, through no fault of theirs
            if response.verdict != "yes":
                failed[name] = response.verdict
            elif response.share is None or not aggregator.fits(response.share):
                failed[name] = "its share has the wrong type or shape"
            else:
                shares[name] = response.share
        # With a member missing, the masks do not cancel and the sum is random bits.
        if not shares or (plan.masked and len(shares) < len(round.roster)):
            return Outcome(None, failed)
        return Outcome(
            aggregator.add_up(list(shares.values()), self._job.keys),
            failed,
            lambda: {name: aggregator.read(share)[:size] for name, share in shares.items()},
        )

    def _gather(self, round: Round, at: int) -> dict[str, Response]:
        # A masked count is planned once, so there is no second try without a latecomer.
        once = self._proposal.plan.masked and round.statistic in COUNTS
        enough = len(round.roster) if once else self._proposal.quorum
        deadline = time.monotonic() + self._job.deadline
        responses: dict[str, Response] = {}
        while awaited := tuple(name for name in round.roster if name not in responses):
            willing = sum(r.verdict in ("yes", Refusal.ROUND_USED) for r in responses.values())
            if self._proposal.plan.masked and willing + len({*awaited, *self.returned}) < enough:
                raise too_few({n: r.verdict for n, r in responses.items() if r.verdict != "yes"})
            if time.monotonic() > deadline and willing >= enough:
                break
            self._report(at, awaited)
            for name, response in self._courier.collect().items():
                if name in round.roster:
                    responses[name] = response
                elif response.verdict == "yes" and response.share is None:  # not a late round
                    self.returned.add(name)
        return responses

    def announce(self, ending: Ending) -> bool:
        """Say that the study is over, and deliver its model. Return whether all heard."""
        awaited, start = set(self._proposal.members), time.monotonic()
        unserved = set(awaited)
        self._courier.send(awaited, ending)
        while awaited:
            waited = time.monotonic() - start
            if waited > _FAREWELL:  # after that, wait only for those who are there but busy
                self._job.journal.heed()
                if waited > self._job.deadline or not self._courier.is_expecting():
                    break
            for name, response in self._courier.collect().items():
                if response.verdict == "pending" and name in unserved and self._model:
                    unserved.remove(name)
                    record, weights = self._model
                    self._courier.send([name], ending.model_copy(update={"model": record}), weights)
                else:
                    awaited.discard(name)
        return not awaited

    @cached_property
    def _model(self) -> tuple[str, Array] | None:
        packed = self._job.journal.model()
        if packed is None or len(packed.weights) > MAX_REQUEST_ARRAY:
            return None
        return packed.record.decode(), to_array(np.frombuffer(packed.weights, np.uint8))

"""What a registry allows, and the fixed codes with which it refuses."""

from enum import StrEnum

from pydantic import Field

from ..study.fields import Delta, Name
from ..study.frozen import Frozen
from .charges import Charge, charge_plan
from .plan import Plan


class Refusal(StrEnum):
    """All that a coordinator learns about a refusal. None of these depends on a record."""

    FAULT = "it met a fault, which its own output describes"
    MALFORMED = "the request is malformed"
    BUDGET = "the study would take it past its limit on epsilon"
    CENTRAL_NOISE = "it does not trust the coordinator to add the noise"
    COLLUDERS = "the plan allows for fewer colluders than it requires"
    HELD_BACK = "the plan trains on patients whom it holds back, or evaluates on others"
    PLUGIN = "the study needs a plug-in that it has not installed and allowed"
    ROSTER = "the roster is forged, leaves it out, or is not one that it approved"
    COLUMNS = "it has no data set with the study's name and columns"
    REHEARSAL = "the study did not run when rehearsed on generated records"
    BUSY = "too many studies already await its decision"
    REJECTED = "its operator rejected the study"
    WITHDRAWN = "it has withdrawn from the study"
    RESTORED = "its ledger was restored from an old copy, which ends its open studies"
    OVER = "the study is over there"
    UNKNOWN_PLAN = "it did not agree to this plan"
    OUTSIDE_PLAN = "the plan has no such release or round"
    ROUND_USED = "this round has been used"


class Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.value)
        self.refusal = refusal


class Policy(Frozen):
    max_epsilon: float = Field(gt=0, le=1000)
    """For each patient, over all studies for ever, at `delta`."""
    delta: Delta = 1e-7
    colluders: int = Field(default=1, ge=1)
    trusts_coordinator: bool = False
    auto_approve: float = Field(default=0, ge=0, le=1000)
    """A study among pinned peers whose charge is at most this epsilon needs no person."""
    plugins: list[Name] = []
    """The installed mechanisms and models that studies may name."""

    def check(self, plan: Plan, *, spent: list[Charge]) -> Charge:
        """Return the plan's charge, if each account that has `spent` so much can bear it.

        The cost is worked out here. No epsilon that a coordinator states is ever used.
        """
        if plan.noise == "central" and not self.trusts_coordinator:
            raise Refused(Refusal.CENTRAL_NOISE)
        if plan.noise == "shared" and plan.colluders < self.colluders:
            raise Refused(Refusal.COLLUDERS)
        if any((r.part == "held_back") != (r.statistic == "quality") for r in plan.releases):
            raise Refused(Refusal.HELD_BACK)
        charge = charge_plan(plan, delta=self.delta)
        for account in (Charge(), *spent):
            if not (account + charge).epsilon(self.delta) <= self.max_epsilon:
                raise Refused(Refusal.BUDGET)
        return charge

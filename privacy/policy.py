"""What a registry allows, and the fixed codes with which it refuses."""

import math
from dataclasses import dataclass
from enum import IntEnum

from .accounting import plan_epsilon
from .plan import Plan


class Refusal(IntEnum):
    """All that a coordinator learns about a refusal. None of these depends on a record."""

    FAILED = 100
    MALFORMED = 101
    EPSILON = 102
    DELTA = 103
    CENTRAL_NOISE = 104
    COLLUDERS = 105
    ROSTER = 106
    UNKNOWN_PLAN = 107
    OUTSIDE_PLAN = 108
    STEP_USED = 109

    @property
    def reason(self) -> str:
        return _REASONS[self]


_REASONS = {
    Refusal.FAILED: "it met a fault, which its own log describes",
    Refusal.MALFORMED: "the request is malformed",
    Refusal.EPSILON: "the plan's epsilon is over its limit",
    Refusal.DELTA: "the plan's delta is over its limit",
    Refusal.CENTRAL_NOISE: "it does not trust the coordinator to add the noise",
    Refusal.COLLUDERS: "the plan allows for fewer colluders than it requires",
    Refusal.ROSTER: "it is not on the roster",
    Refusal.UNKNOWN_PLAN: "it did not agree to this plan",
    Refusal.OUTSIDE_PLAN: "the plan has no such release or step",
    Refusal.STEP_USED: "this step has been used",
}


class Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.refusal = refusal


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_epsilon: float = 8.0
    max_delta: float = 1e-5
    colluders: int = 1
    trusts_coordinator: bool = False

    def check(self, plan: Plan) -> None:
        """Refuse a plan that is outside the policy. Its cost is worked out here, never told."""
        if plan.noise == "central" and not self.trusts_coordinator:
            raise Refused(Refusal.CENTRAL_NOISE)
        if plan.noise == "shared" and plan.colluders < self.colluders:
            raise Refused(Refusal.COLLUDERS)
        if plan.delta > self.max_delta:
            raise Refused(Refusal.DELTA)
        if not plan_epsilon(plan) <= self.max_epsilon:
            raise Refused(Refusal.EPSILON)


ALLOW_ALL = Policy(max_epsilon=math.inf, max_delta=1.0, trusts_coordinator=True)
"""For simulation, where one person holds all of the records."""

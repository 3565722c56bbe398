"""What a plan takes from a registry's lasting budget.

Later studies are chosen after seeing earlier ones, so their loss distributions cannot simply be
composed up to a limit. Adding up μ² of Gaussian DP is valid even then (Smith and Thakurta 2022,
arXiv 2210.17520). Turning a sampled plan into a μ is our own derivation.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from ..study.fields import Delta
from ..study.frozen import Frozen
from ..study.guarantee import format_epsilon
from ..study.validation import validate
from .accounting import Exposure, exact_mu, gaussian_epsilon, plan_epsilon, privacy_loss
from .plan import Plan

_SLACK = 1e-3  # of the policy's delta, for each sampled plan
_GRID = 8000


@dataclass(frozen=True)
class Charge:
    """μ-Gaussian DP, except with probability `slack`."""

    mu_squared: float = 0.0
    slack: float = 0.0

    def __add__(self, other: Charge) -> Charge:
        return Charge(self.mu_squared + other.mu_squared, self.slack + other.slack)

    def epsilon(self, delta: float) -> float:
        return gaussian_epsilon(math.sqrt(self.mu_squared), delta=delta - self.slack)


class _Question(Frozen):
    delta: Delta


@dataclass(frozen=True)
class Cost:
    """A plan's own epsilon, and what a policy's ledger charges for it."""

    epsilon: float
    delta: float
    charge: float
    policy_delta: float

    def __str__(self) -> str:
        return (
            f"The study's epsilon is {format_epsilon(self.epsilon)} at delta {self.delta:g}. The "
            f"ledger charges {format_epsilon(self.charge)} at the policy's delta, "
            f"{self.policy_delta:g}."
        )


def state_cost(plan: Plan, *, delta: float) -> Cost:
    delta = validate(_Question, {"delta": delta}).delta
    charge = charge_plan(plan, delta=delta).epsilon(delta)
    return Cost(plan_epsilon(plan), plan.delta, charge, delta)


@lru_cache(maxsize=64)
def charge_plan(plan: Plan, *, delta: float) -> Charge:
    """Return the plan's charge under a policy with this `delta`. It is exact if unsampled."""
    parts = [_charge([(r.event, 1) for r in part], delta * _SLACK) for part in plan.by_part]
    return Charge(max(part.mu_squared for part in parts), max(part.slack for part in parts))


def _charge(exposure: Exposure, slack: float) -> Charge:
    """Find the least μ with δ(ε) ≤ slack + (1 − slack) δ_μ(ε) for every ε ≥ 0."""
    import numpy as np
    from scipy.special import log_ndtr, ndtr

    if (mu := exact_mu(exposure)) is not None:
        return Charge(mu**2)
    loss = privacy_loss(exposure, delta=slack)
    if not math.isfinite(reach := loss.get_epsilon_for_delta(slack)):
        return Charge(math.inf)
    # Past `reach` the slack covers everything. Before it both curves fall, so it is enough that
    # each interval's start on the one lies under its end on the other.
    epsilons = np.linspace(0, reach, _GRID + 1)
    needed = (np.asarray(loss.get_delta_for_epsilon(epsilons[:-1].tolist())) - slack) / (1 - slack)
    ends = epsilons[1:]
    low, high = 1e-9, 1e9
    while high > low * (1 + 1e-6):
        mu = math.sqrt(low * high)
        deltas = ndtr(mu / 2 - ends / mu) - np.exp(ends + log_ndtr(-mu / 2 - ends / mu))
        low, high = (low, mu) if (needed <= deltas).all() else (mu, high)
    return Charge(high**2, slack)

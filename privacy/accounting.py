"""What a plan costs. Every figure here errs toward the larger epsilon."""

import math
from collections.abc import Sequence
from functools import lru_cache

from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, get_epsilon_gaussian
from dp_accounting.pld import privacy_loss_distribution
from dp_accounting.rdp import RdpAccountant

from ..study.guarantee import Guarantee
from ..study.schema import Delta
from ..study.validation import validate
from .plan import Mechanism, Plan

_ROOT_FINDING_ERROR = 1e-9
_RDP_ORDERS = (2, 3, 4, 8, 16, 32, 64, 256)


class _Question(Mechanism):
    delta: Delta


def account(*, sampling_rate: float, noise_multiplier: float, steps: int, delta: float) -> float:
    """Return the epsilon of DP-SGD with Poisson sampling, for adding or removing one patient."""
    given = {"sampling_rate": sampling_rate, "noise_multiplier": noise_multiplier, "steps": steps}
    question = validate(_Question, given | {"delta": delta})
    return compose([question], delta=question.delta)


@lru_cache(maxsize=256)
def plan_epsilon(plan: Plan) -> float:
    """Return the plan's epsilon at its delta. A patient is in one part, so the dearest counts."""
    parts = {release.part for release in plan.releases}
    return max(
        compose([release for release in plan.releases if release.part == part], delta=plan.delta)
        for part in parts
    )


def state_guarantee(plan: Plan) -> Guarantee:
    """Return the plan's epsilon as each observer sees it."""
    epsilon = plan_epsilon(plan)
    return Guarantee(
        public=epsilon,
        registry=epsilon,
        coordinator=math.inf if plan.noise == "central" else epsilon,
        delta=plan.delta,
        noise=plan.noise,
        colluders=plan.colluders,
    )


def compose(mechanisms: Sequence[Mechanism], *, delta: float) -> float:
    """Return the epsilon of running all of `mechanisms` on the same patients."""
    if any(mechanism.noise_multiplier == 0 for mechanism in mechanisms):
        return math.inf
    sampled = [m for m in mechanisms if m.sampling_rate < 1]
    # Unsampled Gaussians compose exactly into one (Dong, Roth and Su 2022, Corollary 3.3).
    mu = math.sqrt(sum(m.steps / m.noise_multiplier**2 for m in mechanisms if m not in sampled))
    if not sampled:
        return float(get_epsilon_gaussian(1 / mu, delta)) + _ROOT_FINDING_ERROR
    if mu:
        sampled.append(Mechanism.model_construct(noise_multiplier=1 / mu))
    interval = _choose_interval(sampled, delta)
    composed = privacy_loss_distribution.identity(interval)
    for mechanism in sampled:
        step = privacy_loss_distribution.from_gaussian_mechanism(
            mechanism.noise_multiplier,
            sampling_prob=mechanism.sampling_rate,
            value_discretization_interval=interval,
            pessimistic_estimate=True,
        )
        composed = composed.compose(step.self_compose(mechanism.steps))
    return float(composed.get_epsilon_for_delta(delta))


def _choose_interval(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """Return a grid for the privacy loss that keeps its arrays short. Any grid is sound."""
    rough = RdpAccountant(_RDP_ORDERS)
    for m in mechanisms:
        step = PoissonSampledDpEvent(m.sampling_rate, GaussianDpEvent(m.noise_multiplier))
        rough.compose(step, m.steps)
    longest_step = max(10 / m.noise_multiplier + m.noise_multiplier**-2 for m in mechanisms)
    return min(1.0, max(float(rough.get_epsilon(delta)) * 5e-5, longest_step * 1e-5, 1e-6))

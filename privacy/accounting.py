"""What a plan costs. Every figure here errs toward the larger epsilon.

dp-accounting takes a second to load, so it is imported where it is used.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ..study.fields import Delta
from ..study.guarantee import Guarantee
from ..study.provenance import Provenance, Released
from ..study.validation import validate
from .plan import Event, Plan

if TYPE_CHECKING:
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

_ROOT_FINDING_ERROR = 1e-9
_RDP_ORDERS = (2, 3, 4, 8, 16, 32, 64, 256)
_MIXTURE_COARSENESS = 10  # a mixture's distribution is far slower to build


Exposure = Sequence[tuple[Event, int]]
"""Events, each with how many copies of one patient are in its sum."""


class _Question(Event):
    delta: Delta


def account(*, sampling_rate: float, noise_multiplier: float, steps: int, delta: float) -> float:
    """Return the epsilon of DP-SGD with Poisson sampling, for adding or removing one patient."""
    given = {"sampling_rate": sampling_rate, "noise_multiplier": noise_multiplier, "steps": steps}
    question = validate(_Question, given | {"delta": delta})
    return _compose([(question, 1)], delta=question.delta)


@lru_cache(maxsize=256)
def plan_epsilon(plan: Plan, overlap: int = 1) -> float:
    """Return the plan's epsilon at its delta, for a patient in `overlap` of the registries."""
    # Each registry puts the patient in one part, by its own key. The dearest outcome counts.
    epsilons = []
    for parts in itertools.combinations_with_replacement(plan.by_part, overlap):
        if plan.noise == "local":
            exposure = [(release.event, 1) for part in parts for release in part]
        else:
            exposure = [(r.event, n) for r, n in Counter(r for part in parts for r in part).items()]
        epsilons.append(_compose(exposure, delta=plan.delta))
    return max(epsilons)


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
        in_two=plan_epsilon(plan, 2),
    )


def state_provenance(plan: Plan, **others: Any) -> Provenance:
    """Return what a model's card says of how it was made."""
    return Provenance(
        guarantee=state_guarantee(plan),
        releases=tuple(
            Released(**release.model_dump(include=set(Released.model_fields)), method=str(release))
            for release in plan.releases
        ),
        **others,
    )


def gaussian_epsilon(mu: float, *, delta: float) -> float:
    """Return the epsilon of μ-Gaussian DP."""
    if mu == 0:
        return 0.0
    if math.isinf(mu) or delta <= 0:
        return math.inf
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(1 / mu, delta)) + _ROOT_FINDING_ERROR


def exact_mu(exposure: Exposure) -> float | None:
    """Return the μ of all the events together, or None if there is no exact one."""
    if any(m.noise_multiplier == 0 for m, _ in exposure):
        return math.inf
    if not all(_is_plain(m) for m, _ in exposure):
        return None
    # Unsampled Gaussians compose exactly into one (Dong, Roth and Su 2022, Corollary 3.3).
    return math.sqrt(sum(m.steps * (copies / m.noise_multiplier) ** 2 for m, copies in exposure))


def _is_plain(event: Event) -> bool:
    return event.distribution == "gaussian" and event.sampling_rate == 1


def privacy_loss(exposure: Exposure, *, delta: float) -> PrivacyLossDistribution:
    """Return the pessimistic loss distribution."""
    from dp_accounting.pld import privacy_loss_distribution as pld

    sampled = [(m, copies) for m, copies in exposure if not _is_plain(m)]
    if mu := exact_mu([(m, copies) for m, copies in exposure if _is_plain(m)]):
        sampled.append((Event.model_construct(noise_multiplier=1 / mu), 1))
    interval = _choose_interval([m for m, _ in sampled], delta, max(c for _, c in sampled))
    composed = pld.identity(interval)
    for mechanism, copies in sampled:
        composed = composed.compose(
            _step(mechanism, copies, interval).self_compose(mechanism.steps)
        )
    return composed


def _compose(exposure: Exposure, *, delta: float) -> float:
    if (mu := exact_mu(exposure)) is not None:
        return gaussian_epsilon(mu, delta=delta)
    return float(privacy_loss(exposure, delta=delta).get_epsilon_for_delta(delta))


def _step(mechanism: Event, copies: int, interval: float) -> PrivacyLossDistribution:
    from dp_accounting.pld import privacy_loss_distribution as pld

    sigma, q = mechanism.noise_multiplier, mechanism.sampling_rate
    if mechanism.distribution == "laplace":
        return pld.from_laplace_mechanism(
            sigma / math.sqrt(2), copies, value_discretization_interval=interval
        )
    if copies == 1:
        return pld.from_gaussian_mechanism(
            sigma, value_discretization_interval=interval, sampling_prob=q
        )
    # Each copy is sampled on its own (Ganesh 2024, arXiv 2401.10294).
    drawn = range(copies + 1)
    chances = [math.comb(copies, k) * q**k * (1 - q) ** (copies - k) for k in drawn]
    return pld.from_mixture_gaussian_mechanism(
        sigma, list(drawn), chances, value_discretization_interval=interval
    )


def _choose_interval(mechanisms: Sequence[Event], delta: float, copies: int) -> float:
    """Return a grid for the privacy loss that keeps its arrays short. Any grid is sound."""
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
    from dp_accounting.rdp import RdpAccountant

    rough = RdpAccountant(_RDP_ORDERS)
    for m in mechanisms:
        step = PoissonSampledDpEvent(m.sampling_rate, GaussianDpEvent(m.noise_multiplier))
        rough.compose(step, m.steps)
    longest_step = max(10 / m.noise_multiplier + m.noise_multiplier**-2 for m in mechanisms)
    interval = max(float(rough.get_epsilon(delta)) * 5e-5, longest_step * 1e-5, 1e-6)
    return min(1.0, interval if copies == 1 else interval * copies * _MIXTURE_COARSENESS)

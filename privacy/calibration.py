"""Compiles a study's settings into a plan that meets its epsilon. It never sees a record."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from dp_accounting import get_sigma_gaussian
from scipy.optimize import brentq

from ..study.coders import name_tokenizer
from ..study.errors import EpsiloError
from ..study.schema import Privacy, StudyFile, Training
from ..study.validation import validate
from .accounting import plan_epsilon
from .plan import MAX_NOISE_MULTIPLIER, MIN_NOISE_MULTIPLIER, Plan, Release, Statistic

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Count:
    """A count that is released once, before training."""

    statistic: Statistic
    bound: float
    share: float
    """Its part of the budget, in μ² of Gaussian DP."""


PATIENTS = Count("patients", bound=1.0, share=0.005)


def plan_study(study: StudyFile) -> Plan:
    """Return the plan of a study."""
    counts = [PATIENTS]
    if study.model.start is None:  # an earlier model brings its codes and words
        counts.append(Count("labels", bound=math.sqrt(len(study.tasks)), share=0.15))
        if name_tokenizer(study.model) is None:
            counts.append(Count("words", bound=1.0, share=0.07))
    return calibrate(study.privacy, study.training, tuple(counts))


@lru_cache(maxsize=256)
def calibrate(privacy: Privacy, training: Training, counts: tuple[Count, ...]) -> Plan:
    """Give each count its share of the budget, and the gradients the least noise that fits."""
    # Overlapping patients add up inside one noised sum, or compose across separately noised ones.
    overlap = math.sqrt(privacy.overlap) if privacy.noise == "local" else privacy.overlap
    sigma = float(get_sigma_gaussian(privacy.epsilon, privacy.delta)) * overlap

    def draft(gradient_sigma: float) -> Plan:
        sigmas = {count: _usable(sigma / math.sqrt(count.share)) for count in counts}
        return _draft(privacy, training, sigmas, gradient_sigma)

    if math.isinf(privacy.epsilon):
        return draft(0.0)
    steps = training.rounds * training.local_steps
    unsampled = sigma * math.sqrt(steps / (1 - sum(count.share for count in counts)))
    if training.sampling_rate == 1:
        return draft(_usable(unsampled * (1 + 1e-6)))
    return draft(
        _find_least_noise(
            lambda candidate: plan_epsilon(draft(candidate), privacy.overlap) - privacy.epsilon,
            guess=unsampled * training.sampling_rate,
        )
    )


def _usable(sigma: float) -> float:
    return max(sigma, MIN_NOISE_MULTIPLIER) if sigma else 0.0


def _draft(
    privacy: Privacy, training: Training, counts: Mapping[Count, float], gradient_sigma: float
) -> Plan:
    releases = [
        Release(statistic=count.statistic, bound=count.bound, noise_multiplier=sigma)
        for count, sigma in counts.items()
    ]
    gradients = Release(
        statistic="gradients",
        bound=training.clip,
        noise_multiplier=gradient_sigma,
        sampling_rate=training.sampling_rate,
        steps=training.rounds * training.local_steps,
    )
    return validate(
        Plan,
        {
            "noise": privacy.noise,
            "colluders": privacy.colluders,
            "delta": privacy.delta,
            "held_back": training.held_back,
            "local_steps": training.local_steps,
            "releases": (*releases, gradients),
        },
    )


def _find_least_noise(excess: Callable[[float], float], *, guess: float) -> float:
    """Return about the least multiplier whose `excess` is not positive, having checked it."""
    low = high = max(guess, 0.8)  # accounting is slow below this, so go there only if need be
    while excess(high) > 0:
        low, high = high, high * 1.5
        if high > MAX_NOISE_MULTIPLIER:
            raise EpsiloError(
                "No noise reaches this epsilon. Raise it or delta, or cut the rounds."
            )
    while excess(low) <= 0:
        if low == MIN_NOISE_MULTIPLIER:
            return low
        low, high = _usable(low / 1.5), low
    sigma = float(brentq(excess, low, high, rtol=_TOLERANCE))  # pyright: ignore[reportArgumentType]
    while excess(sigma) > 0:
        sigma = min(high, sigma * (1 + _TOLERANCE))
    return sigma

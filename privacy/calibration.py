"""Compiles a study's settings into a plan that meets its epsilon. It never sees a record."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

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

_ADJUSTMENTS = 20  # of an abstaining classifier's penalties
_FOR_ADJUSTMENTS = 0.03  # of what the gradients get


def plan_study(study: StudyFile) -> Plan:
    """Return the plan of a study."""
    counts = [PATIENTS] if study.training.rounds else []
    if study.model.start is None:  # an earlier model brings its codes and words
        counts.append(Count("labels", bound=math.sqrt(len(study.tasks)), share=0.15))
        if name_tokenizer(study.model) is None:
            counts.append(Count("words", bound=1.0, share=0.07))
    return calibrate(
        study.privacy,
        study.training,
        tuple(counts),
        evaluates=study.training.held_back > 0,
        abstaining_classes=study.abstaining_classes,
    )


@lru_cache(maxsize=256)
def calibrate(
    privacy: Privacy,
    training: Training,
    counts: tuple[Count, ...],
    *,
    evaluates: bool = False,
    abstaining_classes: int = 0,
) -> Plan:
    """Give each count its share of the budget, and the gradients the least noise that fits.

    Held-back patients are in none of those, so the evaluation has their whole budget.
    """
    # Overlapping patients add up inside one noised sum, or compose across separately noised ones.
    overlap = math.sqrt(privacy.overlap) if privacy.noise == "local" else privacy.overlap
    sigma = float(get_sigma_gaussian(privacy.epsilon, privacy.delta)) * overlap * (1 + 1e-6)
    steps = training.rounds * training.local_steps
    adjustments = min(_ADJUSTMENTS, max(0, training.rounds - 1)) if abstaining_classes else 0
    noisier = max(1, math.sqrt(adjustments / max(1, steps) / _FOR_ADJUSTMENTS))

    def draft(gradient_sigma: float, *, evaluates: bool = evaluates) -> Plan:
        sampled = {"sampling_rate": training.sampling_rate}
        releases = [_release(c.statistic, c.bound, sigma / math.sqrt(c.share)) for c in counts]
        if steps:
            releases += [
                _release("gradients", training.clip, gradient_sigma, steps=steps, **sampled)
            ]
        if adjustments:
            bound, own = math.sqrt(abstaining_classes), gradient_sigma * noisier
            releases += [_release("retained", bound, own, steps=adjustments, **sampled)]
        if evaluates:
            releases += [_release("quality", 1.0, sigma, part="held_back")]
        settings = privacy.model_dump(include={"noise", "colluders", "delta"})
        settings |= training.model_dump(include={"held_back", "local_steps"})
        return validate(Plan, settings | {"releases": tuple(releases)})

    if math.isinf(privacy.epsilon) or not steps:
        return draft(0.0)
    left = 1 - sum(count.share for count in counts)
    unsampled = sigma * math.sqrt((steps + adjustments / noisier**2) / left)
    if training.sampling_rate == 1:
        return draft(unsampled)

    def excess(candidate: float) -> float:
        # Only a patient in several registries can be both trained on and held back.
        plan = draft(candidate, evaluates=evaluates and privacy.overlap > 1)
        return plan_epsilon(plan, privacy.overlap) - privacy.epsilon

    return draft(_find_least_noise(excess, guess=unsampled * training.sampling_rate))


def _release(statistic: Statistic, bound: float, sigma: float, **more: Any) -> Release:
    return Release(statistic=statistic, bound=bound, noise_multiplier=_usable(sigma), **more)


def _usable(sigma: float) -> float:
    return max(sigma, MIN_NOISE_MULTIPLIER) if sigma else 0.0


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

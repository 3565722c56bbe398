"""Compiles a study's settings into a plan that meets its epsilon. It never sees a record."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dp_accounting import get_sigma_gaussian
from scipy.optimize import brentq

from ..models.tallies import bound_means, count_marks, has_few_labels
from ..study.coders import name_tokenizer
from ..study.errors import EpsiloError
from ..study.schema import OWN_STRATEGY, Privacy, StudyFile, Training
from ..study.validation import validate
from .accounting import plan_epsilon
from .mechanisms import find_mechanism
from .plan import (
    COUNTS,
    MAX_NOISE_MULTIPLIER,
    MIN_NOISE_MULTIPLIER,
    Distribution,
    Event,
    Plan,
    Release,
    Statistic,
)

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Count:
    """A count that is released once, before training."""

    statistic: Statistic
    bound: float
    share: float
    """Its part of the budget, in μ² of Gaussian DP."""
    l1_bound: float | None = None
    """Without one, the noise is always Gaussian."""


PATIENTS = Count("patients", bound=1.12, share=0.005, l1_bound=1.501)

_ADJUSTMENTS = 20  # of an abstaining classifier's penalties
_FOR_ADJUSTMENTS = 0.03  # of what the gradients get


def plan_study(study: StudyFile) -> Plan:
    """Return the plan of a study."""
    quorum = study.federation.min_registries
    if (
        quorum
        and study.privacy.noise == "shared"
        and len(find_mechanism(study.privacy.mechanism).bands) > 1
    ):
        raise EpsiloError(
            "federation.min_registries: Shares of correlated noise make the whole only if every "
            "registry is in every round. Remove this key, or use local noise."
        )
    return calibrate(
        study.privacy,
        study.training,
        _list_counts(study),
        evaluates=study.training.held_back > 0,
        abstaining_classes=study.abstaining_classes,
    )


def _list_counts(study: StudyFile) -> tuple[Count, ...]:
    data, marks = study.data, count_marks(study)
    if study.family == "counts":  # with room for clipping's margin, which would bias them
        return (Count("tables", bound=math.sqrt(marks) * 1.001, share=1),)
    counts = [PATIENTS] if study.training.rounds else []
    if study.model.start is None:  # an earlier model brings its codes, words and means
        share = 0.02 if study.is_composite and has_few_labels(study) else 0.15
        counts.append(Count("labels", bound=math.sqrt(marks), share=share, l1_bound=marks))
        if data.text and name_tokenizer(study.model) is None:
            counts.append(Count("words", bound=1.0, share=0.07))
        if data.events:
            counts.append(Count("events", bound=1.0, share=0.1))
        if data.table:
            counts.append(Count("means", bound=bound_means(study), share=0.05))
    return tuple(counts)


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
    if training.strategy != OWN_STRATEGY and privacy.noise != "local":
        raise EpsiloError(
            f"training.strategy: {training.strategy!r} needs each registry's own model, and "
            f"{privacy.noise} noise shows only their sum. Use local noise."
        )
    mechanism = find_mechanism(privacy.mechanism)
    described = {"statistic": "gradients", "bound": training.clip, "noise_multiplier": 0}
    shape = validate(Release, described | mechanism.describe(), source="privacy.mechanism")
    return _calibrate(
        privacy, training, counts, shape, mechanism.counts, evaluates, abstaining_classes
    )


@lru_cache(maxsize=256)
def _calibrate(
    privacy: Privacy,
    training: Training,
    counts: tuple[Count, ...],
    shape: Release,
    count_noise: Distribution,
    evaluates: bool,
    abstaining_classes: int,
) -> Plan:
    # Overlapping patients add up inside one noised sum, or compose across separately noised ones.
    overlap = math.sqrt(privacy.overlap) if privacy.noise == "local" else privacy.overlap
    sigma = float(get_sigma_gaussian(privacy.epsilon, privacy.delta)) * overlap * (1 + 1e-6)
    steps = training.rounds * training.local_steps
    adjustments = min(_ADJUSTMENTS, max(0, training.rounds - 1)) if abstaining_classes else 0
    noisier = max(1, math.sqrt(adjustments / max(1, steps) / _FOR_ADJUSTMENTS))
    # With bands, patients take turns, and are sampled more often in theirs.
    rate = min(1, training.sampling_rate * len(shape.bands))

    def count(own: Count) -> Release:
        laplace = own.l1_bound is not None and count_noise == "laplace"
        more = {"distribution": count_noise, "bound": own.l1_bound} if laplace else {}
        return _release(own.statistic, sigma / math.sqrt(own.share), **{"bound": own.bound} | more)

    def draft(gradient_sigma: float, *, evaluates: bool = evaluates) -> Plan:
        releases = list(map(count, counts))
        if steps:
            own = shape.model_dump(exclude=set(Event.model_fields) | {"statistic"})
            releases += [
                _release("gradients", gradient_sigma, steps=steps, sampling_rate=rate, **own)
            ]
        if adjustments:
            own = {"bound": math.sqrt(abstaining_classes), "sampling_rate": training.sampling_rate}
            releases += [_release("retained", gradient_sigma * noisier, steps=adjustments, **own)]
        if evaluates:
            releases += [_release("quality", sigma, bound=1.0, part="held_back")]
        settings = privacy.model_dump(include={"noise", "colluders", "delta"})
        settings |= training.model_dump(include={"held_back", "local_steps", "quantise"})
        return validate(Plan, settings | {"releases": tuple(releases)})

    if math.isinf(privacy.epsilon) or not steps:
        return draft(0.0)
    # What the steps would cost at a multiplier of one, if none were sampled, in μ².
    events = [r.event for r in draft(1.0, evaluates=False).releases if r.statistic not in COUNTS]
    cost = sum(event.steps / event.noise_multiplier**2 for event in events)
    unsampled = sigma * math.sqrt(cost / (1 - sum(own.share for own in counts)))
    if count_noise == "gaussian" and all(event.sampling_rate == 1 for event in events):
        return draft(unsampled)

    def excess(candidate: float) -> float:
        # Only a patient in several registries can be both trained on and held back.
        plan = draft(candidate, evaluates=evaluates and privacy.overlap > 1)
        return plan_epsilon(plan, privacy.overlap) - privacy.epsilon

    return draft(_find_least_noise(excess, guess=unsampled * events[0].sampling_rate))


def _release(statistic: Statistic, sigma: float, **more: Any) -> Release:
    return Release(statistic=statistic, noise_multiplier=_usable(sigma), **more)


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

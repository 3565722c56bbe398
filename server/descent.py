"""The optimiser. It runs after the sum, so all of its state comes from noised values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ..models.blueprint import Noised
from ..models.design import Design
from ..models.weights import Weights
from ..privacy.plan import Plan
from ..study.schema import Training


@dataclass(frozen=True, kw_only=True)
class Descent:
    """All that is needed to go on from the start of `round`."""

    blueprint: str
    step_size: float
    """What a noised sum is multiplied by."""
    momentum: float
    weights: Weights
    velocity: Weights
    round: int = 0
    lost: int = 0
    """Rounds that were used up and gave no sum."""
    roster: tuple[str, ...]
    misses: dict[str, int] = field(default_factory=dict)
    """How often each registry has been left out."""


def begin(
    design: Design,
    counts: Mapping[str, Noised],
    plan: Plan,
    training: Training,
    roster: tuple[str, ...],
) -> Descent:
    """Choose the step size: as long as stability allows, and shorter the greater the noise."""
    descent = Descent(
        blueprint=design.blueprint,
        step_size=0.0,
        momentum=training.momentum,
        weights=design.weights,
        velocity=np.zeros_like(design.weights),
        roster=roster,
    )
    if (release := plan.by_statistic.get("gradients")) is None:
        return descent
    patients = counts["patients"]
    # Never the size of the real batch, which is secret.
    batch = max(float(patients.values[0]), patients.deviation, 1) * release.sampling_rate
    noise = plan.total_deviation(release, registries=len(roster)) * math.sqrt(plan.rounds(release))
    if training.learning_rate is not None:
        step_size = training.learning_rate / batch
    else:
        for_stability = batch * release.bound / design.pace.longest_step
        for_noise = noise / (1 - training.momentum) / design.pace.tolerated_noise
        step_size = 1 / (for_stability + for_noise)
    return replace(descent, step_size=step_size)


def advance(descent: Descent, gradient: Noised, *, fixed: int = 0) -> Descent:
    """Take one step with Nesterov's momentum. The first `fixed` weights are not trained."""
    step = np.multiply(gradient.values, descent.step_size, dtype=np.float32)
    step[:fixed] = 0
    velocity = np.multiply(descent.velocity, descent.momentum)
    velocity += step
    torch.from_numpy(step).add_(torch.from_numpy(velocity), alpha=descent.momentum)
    return replace(descent, weights=np.subtract(descent.weights, step, out=step), velocity=velocity)

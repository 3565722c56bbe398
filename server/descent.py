"""The optimiser. It runs after the sum, so all of its state comes from noised values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from ..models.blueprint import Noised
from ..models.design import Design
from ..models.weights import Weights
from ..privacy.clipping import VOTE
from ..privacy.plan import Plan
from ..protocol.messages import LEAST_REACH
from ..study.schema import OWN_STRATEGY, Training

_REACH_RATE = 0.2


@dataclass(frozen=True, kw_only=True)
class Descent:
    """All that is needed to go on from the start of `round`."""

    blueprint: str
    step_size: float
    """What a noised sum is multiplied by."""
    momentum: float
    weights: Weights
    velocity: Weights
    batch: float = 1.0
    """About how many vectors a step adds up."""
    tolerance: float = 1.0
    """The noise that a weight can bear, which gives some strategies their scale."""
    reach: float = 1.0
    """Where adaptive clipping has moved the bound, in units of the plan's."""
    frozen: int = 0
    penalised: int = 0
    """Both as in the `Design`."""
    memory: dict[str, NDArray] = field(default_factory=dict)
    """A strategy's."""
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
        frozen=design.frozen,
        penalised=design.penalised,
        roster=roster,
    )
    if (release := plan.by_statistic.get("gradients")) is None:
        return descent
    patients = counts["patients"]
    # Never the size of the real batch, which is secret.
    batch = max(float(patients.values[0]), patients.deviation, 1) * release.sampling_rate
    batch = len(roster) if release.unit == "registry" else batch / len(release.bands)
    noise = plan.total_deviation(release, registries=len(roster)) * math.sqrt(plan.rounds(release))
    noise *= math.hypot(*release.bands) / sum(release.bands)  # later steps take some back
    momentum = training.momentum if training.strategy in (OWN_STRATEGY, "fedavgm") else 0
    if training.learning_rate is not None:
        step_size = training.learning_rate / batch
    else:
        for_stability = batch * release.bound / design.pace.longest_step
        for_noise = noise / (1 - momentum) / design.pace.tolerated_noise
        step_size = 1 / (for_stability + for_noise)
    return replace(descent, step_size=step_size, batch=batch, tolerance=design.pace.tolerated_noise)


def count_votes(descent: Descent, total: Noised, plan: Plan) -> Descent:
    """Move an adaptive bound toward the median norm. The votes are the last coordinate."""
    release = plan.by_statistic["gradients"]
    if not release.adaptive:
        return descent
    under = total.values[-1] / (VOTE * release.bound * descent.batch * plan.local_steps)
    reach = descent.reach * math.exp(-_REACH_RATE * np.clip(under, -1, 1))
    return replace(descent, reach=float(np.clip(reach, LEAST_REACH, 1 / LEAST_REACH)))


def shrink(descent: Descent, l1: float) -> Descent:
    """Take the proximal step of an L1 penalty on the mean loss. Momentum lengthens it too."""
    if not l1:
        return descent
    weights = descent.weights.copy()
    own, cut = (
        weights[: descent.penalised],
        l1 * descent.step_size * descent.batch / (1 - descent.momentum),
    )
    own -= own.clip(-cut, cut)
    return replace(descent, weights=weights)


def advance(descent: Descent, gradient: Noised) -> Descent:
    """Take one step with Nesterov's momentum."""
    values = gradient.values[: len(descent.weights)]
    step = np.multiply(values, descent.step_size, dtype=np.float32)
    velocity = np.multiply(descent.velocity, descent.momentum)
    velocity += step
    torch.from_numpy(step).add_(torch.from_numpy(velocity), alpha=descent.momentum)
    return replace(descent, weights=np.subtract(descent.weights, step, out=step), velocity=velocity)

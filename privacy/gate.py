"""The release gate: the only way for anything computed from records to leave a registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from ..records.patients import Indices
from .clipping import ClippedSum, Clipper, Rule
from .correlation import Correlation
from .noise import Lattice, Share, Vector, add_noise
from .plan import Part, Plan, Release, Statistic
from .policy import Refusal, Refused
from .quantisation import quantise
from .randomness import Keys, Stream, system_key

_UNCLIPPED = 1e6  # times the bound


@dataclass(frozen=True, kw_only=True)
class Gate:
    """Executes one round of one plan at one registry."""

    plan: Plan
    registries: int
    """How many take part in this round."""
    parts: Mapping[Part, Indices]
    mask: Callable[[Share], None]
    charge: Callable[[Share], Share]
    """Durably uses up the round and returns the share to send, or refuses."""
    keys: Keys = system_key
    correlation: Correlation | None = None
    """For a plan with bands."""
    reach: float = 1.0
    """With adaptive clipping, vectors are clipped at this times the bound, and scaled back."""

    def release(
        self,
        statistic: Statistic,
        round: int,
        source: ClippedSum,
        descend: Callable[[Vector], None] = lambda noised: None,
        *,
        decay: float = 1.0,
    ) -> Share:
        """Sample, clip, sum, noise, mask and charge.

        A round of several steps adds up their noised sums, each step shrinking the earlier ones by
        `decay`. `descend` is given that total before each further step.
        """
        plan, release = self.plan, self.plan.by_statistic.get(statistic)
        if release is None or not 0 <= round < plan.rounds(release):
            raise Refused(Refusal.OUTSIDE_PLAN)
        lattice, steps = (
            Lattice.of(plan, release, registries=self.registries),
            plan.steps_a_round(release),
        )
        total = self._step(release, round * steps, source, lattice)
        for step in range(round * steps + 1, (round + 1) * steps):
            descend(so_far := lattice.decode(total))
            total = lattice.encode(decay * so_far) + self._step(release, step, source, lattice)
        if plan.masked:
            self.mask(total)
        elif bits := plan.bits(release):
            total = quantise(lattice.decode(total), bits)
        return self.charge(total)

    def _step(self, release: Release, step: int, source: ClippedSum, lattice: Lattice) -> Share:
        """An empty sample is treated like any other."""
        stream, part = Stream(self.keys()), self.parts[release.part]
        deviation = self.plan.registry_deviation(release, registries=self.registries)
        if correlation := self.correlation if release.is_correlated else None:
            part = correlation.whose_turn(step, part)
        sample = part[stream.coins(len(part), probability=release.sampling_rate)]
        total = self._sum(release, source, sample)
        if release.is_correlated:
            assert correlation is not None
            return lattice.encode(total + deviation * correlation.draw(step, len(total)))
        return add_noise(
            total,
            deviation=deviation,
            distribution=release.distribution,
            lattice=lattice,
            stream=stream,
        )

    def _sum(self, release: Release, source: ClippedSum, sample: Indices) -> Vector:
        if release.unit == "registry":
            total = source(sample, bound=release.bound * _UNCLIPPED)
            norm = torch.tensor(np.linalg.norm(total))
            return total * Clipper(release.bound).factors(norm).item()
        rule = Rule(release.curve, release.adaptive, 1 if release.distribution == "laplace" else 2)
        if release.adaptive:
            return source(sample, bound=release.bound * self.reach, rule=rule) / self.reach
        return source(sample, bound=release.bound, rule=rule)

"""The release gate: the only way for anything computed from records to leave a registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..records.patients import Indices
from .clipping import ClippedSum
from .noise import Lattice, Share, add_noise
from .plan import Part, Plan, Release, Statistic
from .policy import Refusal, Refused
from .randomness import Keys, Stream, system_key


@dataclass(frozen=True, kw_only=True)
class Gate:
    """Executes one plan at one registry."""

    plan: Plan
    registries: int
    parts: Mapping[Part, Indices]
    charge: Callable[[Release, int], None]
    """Records that a step is used, or refuses."""
    keys: Keys = system_key

    def release(self, statistic: Statistic, step: int, source: ClippedSum) -> Share:
        """Charge, sample, clip, sum and noise one step. An empty sample is treated like any."""
        release = self._planned(statistic)
        self.charge(release, step)
        stream = Stream(self.keys())
        part = self.parts[release.part]
        sample = part[stream.coins(len(part), probability=release.sampling_rate)]
        return add_noise(
            source(sample, bound=release.bound),
            deviation=self.plan.registry_deviation(release, registries=self.registries),
            lattice=self.lattice(statistic),
            stream=stream,
        )

    def lattice(self, statistic: Statistic) -> Lattice:
        return Lattice.of(self.plan, self._planned(statistic), registries=self.registries)

    def _planned(self, statistic: Statistic) -> Release:
        if (release := self.plan.by_statistic.get(statistic)) is None:
            raise Refused(Refusal.OUTSIDE_PLAN)
        return release

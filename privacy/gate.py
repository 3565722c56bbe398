"""The release gate: the only way for anything computed from records to leave a registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..records.patients import Indices
from .clipping import ClippedSum
from .noise import Lattice, Share, Vector, add_noise
from .plan import Part, Plan, Release, Statistic
from .policy import Refusal, Refused
from .randomness import Keys, Stream, system_key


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

    def release(
        self,
        statistic: Statistic,
        round: int,
        source: ClippedSum,
        descend: Callable[[Vector], None] = lambda noised: None,
    ) -> Share:
        """Sample, clip, sum, noise, mask and charge.

        In a round of several steps, `descend` is given each noised sum before the next is made.
        """
        release = self.plan.by_statistic.get(statistic)
        if release is None or not 0 <= round < self.plan.rounds(release):
            raise Refused(Refusal.OUTSIDE_PLAN)
        lattice = Lattice.of(self.plan, release, registries=self.registries)
        total = latest = self._step(release, source, lattice)
        for _ in range(1, self.plan.steps_a_round(release)):
            descend(lattice.decode(latest))
            latest = self._step(release, source, lattice)
            total += latest
        if self.plan.masked:
            self.mask(total)
        return self.charge(total)

    def _step(self, release: Release, source: ClippedSum, lattice: Lattice) -> Share:
        """An empty sample is treated like any other."""
        stream = Stream(self.keys())
        part = self.parts[release.part]
        sample = part[stream.coins(len(part), probability=release.sampling_rate)]
        return add_noise(
            source(sample, bound=release.bound),
            deviation=self.plan.registry_deviation(release, registries=self.registries),
            lattice=lattice,
            stream=stream,
        )

"""The coordinator's half of a release: reading the registries' shares, and adding them up."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from ..models.blueprint import Noised
from .noise import Lattice, Share, Vector, add_noise
from .plan import Plan, Release
from .quantisation import dequantise, measure_quantised
from .randomness import Keys, Stream


@dataclass(frozen=True, kw_only=True)
class Aggregator:
    """For one round."""

    plan: Plan
    release: Release
    registries: int
    size: int
    """Of a patient's vector, without any vote."""

    @cached_property
    def _lattice(self) -> Lattice:
        return Lattice.of(self.plan, self.release, registries=self.registries)

    def fits(self, share: Share) -> bool:
        size = self.size + self.release.adaptive
        if bits := self.plan.bits(self.release):
            whole = (share.dtype, len(share)) == (np.uint8, measure_quantised(size, bits))
            return whole and bool(np.abs(self.read(share)).max() <= 2.0**63 * self._lattice.step)
        return (share.dtype, len(share)) == (self._lattice.dtype, size)

    def read(self, share: Share) -> Vector:
        """A masked share reads as random numbers."""
        if bits := self.plan.bits(self.release):
            return dequantise(share, self.size + self.release.adaptive, bits)
        return self._lattice.decode(share)

    def add_up(self, shares: Sequence[Share], keys: Keys) -> Noised:
        """Return the noised sum of one share from each registry. No share is weighted."""
        plan, release = self.plan, self.release
        if plan.bits(release):
            total = reduce(operator.iadd, map(self.read, shares))
        else:
            total = self.read(reduce(operator.iadd, shares[1:], shares[0].copy()))
        if deviation := plan.coordinator_deviation(release):
            # The grid that a lone registry, adding all of the noise itself, would round to.
            lattice = Lattice.of(plan.model_copy(update={"noise": "local"}), release, registries=1)
            noised = add_noise(
                total,
                deviation=deviation,
                distribution=release.distribution,
                lattice=lattice,
                stream=Stream(keys()),
            )
            total = lattice.decode(noised)
        return Noised(total, plan.total_deviation(release, registries=len(shares)))

"""The coordinator's half of a release: adding up the registries' shares."""

import operator
from collections.abc import Sequence
from functools import reduce

from ..models.blueprint import Noised
from .noise import Lattice, Share, add_noise
from .plan import Plan, Release
from .randomness import Keys, Stream


def aggregate(
    shares: Sequence[Share], *, plan: Plan, release: Release, lattice: Lattice, keys: Keys
) -> Noised:
    """Return the noised sum of one share from each registry. No share is weighted."""
    total = lattice.decode(reduce(operator.iadd, shares[1:], shares[0].copy()))
    if deviation := plan.coordinator_deviation(release):
        # The grid that a lone registry, adding all of the noise itself, would round to.
        lattice = Lattice.of(plan.model_copy(update={"noise": "local"}), release, registries=1)
        noised = add_noise(total, deviation=deviation, lattice=lattice, stream=Stream(keys()))
        total = lattice.decode(noised)
    return Noised(total, plan.total_deviation(release, registries=len(shares)))

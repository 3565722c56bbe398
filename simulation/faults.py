"""Decides which simulated registries leave or go wrong, and makes them do so."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..client.holdings import Holdings
from ..privacy.noise import Vector
from ..study.errors import EpsiloError
from .scenarios import Scenario

REVERSAL = -10.0
"""What a `reversed` registry multiplies its gradients by. It outweighs several sound ones."""


@dataclass(frozen=True)
class Faults:
    faulty: str | None
    departures: Mapping[str, int]
    """The round at which each registry leaves."""


def draw_faults(
    scenario: Scenario, patients: Mapping[str, int], *, rounds: int, quorum: int, seed: int
) -> Faults:
    """`patients` counts those of each registry that takes part."""
    leaving, left = scenario.drop_outs, len(patients) - scenario.drop_outs
    if leaving and left < quorum:
        raise EpsiloError(
            f"drop_outs: If {leaving} of {len(patients)} registries leave, fewer than {quorum} "
            "remain, and the study fails. Give fewer, or lower federation.min_registries."
        )
    if leaving and leaving >= rounds:
        raise EpsiloError(f"drop_outs: Give fewer than training.rounds, which is {rounds}.")
    faulty = None if scenario.faulty == "none" else max(patients, key=patients.__getitem__)
    if not leaving:
        return Faults(faulty, {})
    # Permutations, so that a run with more drop-outs has those of a run with fewer.
    rng = np.random.default_rng(seed)
    names = rng.permutation([name for name in patients if name != faulty])[:leaving]
    when = 1 + rng.permutation(rounds - 1)[:leaving]
    return Faults(faulty, dict(zip(names.tolist(), when.tolist(), strict=True)))


def reverse(holdings: Holdings) -> Holdings:
    """Return holdings whose gradients point uphill, and far beyond their bound."""
    return cast(Holdings, _Reversed(holdings))


@dataclass(frozen=True)
class _Reversed:
    """Stands for both the holdings and their gradients."""

    sound: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sound, name)

    def gradients(self, *given: Any) -> _Reversed:
        return _Reversed(self.sound.gradients(*given))

    def __call__(self, *given: Any, **named: Any) -> Vector:
        return REVERSAL * self.sound(*given, **named)

"""The plan: the frozen list of a study's releases.

The accountant reads it and the gate executes it, so the two cannot disagree. Nothing in it comes
from the records.
"""

import math
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..study.frozen import Frozen
from ..study.schema import MAX_STEPS, Bound, Delta, HeldBack, Noise, SamplingRate

Statistic = Literal["patients", "labels", "words", "gradients", "retained", "quality"]
COUNTS = "patients", "labels", "words"
"""These come first, and once. The others are taken at weights that come with the request."""
Part = Literal["training", "held_back"]

MIN_NOISE_MULTIPLIER = 0.1
MAX_NOISE_MULTIPLIER = 1e9


class Mechanism(Frozen):
    """The Poisson-sampled Gaussian mechanism, run `steps` times: all that epsilon depends on."""

    sampling_rate: SamplingRate = 1.0
    noise_multiplier: float
    steps: int = Field(default=1, ge=1, le=MAX_STEPS)

    @field_validator("noise_multiplier")
    @classmethod
    def _limit_noise(cls, sigma: float) -> float:
        if sigma != 0 and not MIN_NOISE_MULTIPLIER <= sigma <= MAX_NOISE_MULTIPLIER:
            raise ValueError(
                f"Give {MIN_NOISE_MULTIPLIER} to {MAX_NOISE_MULTIPLIER:g}, or 0 for no noise"
            )
        return sigma


class Release(Mechanism):
    """A sum over the patients of one part, each of whom moves it by at most `bound` (L2)."""

    statistic: Statistic
    part: Part = "training"
    bound: Bound


class Plan(Frozen):
    noise: Noise
    colluders: int = Field(ge=1)
    delta: Delta
    held_back: HeldBack
    local_steps: int = Field(ge=1, le=1000)
    releases: tuple[Release, ...] = Field(min_length=1, max_length=16)

    if TYPE_CHECKING:  # pydantic adds it, unknown to pyright

        def __hash__(self) -> int: ...

    @model_validator(mode="after")
    def _check_releases(self) -> Self:
        if len(self.by_statistic) < len(self.releases):
            raise ValueError("A statistic is released twice")
        # A second step would start from weights that only one share of the noise protects.
        if self.local_steps > 1 and self.noise != "local":
            raise ValueError(
                f"{self.noise} noise allows one step a round. Set training.local_steps to 1, "
                "or use local noise"
            )
        if any(release.steps % self.steps_a_round(release) for release in self.releases):
            raise ValueError("The steps do not make whole rounds")
        return self

    @property
    def by_statistic(self) -> dict[Statistic, Release]:
        return {release.statistic: release for release in self.releases}

    @property
    def by_part(self) -> list[list[Release]]:
        parts = dict.fromkeys(release.part for release in self.releases)
        return [[release for release in self.releases if release.part == part] for part in parts]

    @property
    def training_rounds(self) -> int:
        gradients = self.by_statistic.get("gradients")
        return self.rounds(gradients) if gradients else 0

    def steps_a_round(self, release: Release) -> int:
        return self.local_steps if release.statistic == "gradients" else 1

    def rounds(self, release: Release) -> int:
        return release.steps // self.steps_a_round(release)

    @property
    def masked(self) -> bool:
        """Whether a registry's share is unsafe to see alone."""
        return self.noise != "local"

    def registry_deviation(self, release: Release, *, registries: int) -> float:
        """Return the standard deviation of the noise that each registry adds to a step."""
        whole = release.noise_multiplier * release.bound
        match self.noise:
            case "local":
                return whole
            case "shared":
                # Colluders can subtract their own shares, so the others must add up to the whole.
                honest = max(1, registries - self.colluders)
                return whole / math.sqrt(honest)
            case "central":
                return 0.0

    def coordinator_deviation(self, release: Release) -> float:
        return release.noise_multiplier * release.bound if self.noise == "central" else 0.0

    def total_deviation(self, release: Release, *, registries: int) -> float:
        """Return the standard deviation of all the noise in one round's sum."""
        shares = math.sqrt(registries) * self.registry_deviation(release, registries=registries)
        step = math.hypot(shares, self.coordinator_deviation(release))
        return step * math.sqrt(self.steps_a_round(release))

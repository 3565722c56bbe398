"""The plan: the frozen list of a study's releases.

The accountant reads it and the gate executes it, so the two cannot disagree. Nothing in it comes
from the records.
"""

import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..study.fields import MAX_STEPS, Bits, Bound, Delta, HeldBack, Noise, SamplingRate
from ..study.frozen import Frozen

Statistic = Literal[
    "patients", "labels", "words", "events", "means", "tables", "gradients", "retained", "quality"
]
COUNTS = "patients", "labels", "words", "events", "means", "tables"
"""These come first, and once. The others are taken at weights that come with the request."""
Part = Literal["training", "held_back"]
Distribution = Literal["gaussian", "laplace"]
Unit = Literal["patient", "registry"]
Length = Annotated[float, Field(ge=0, le=1)]
Band = Annotated[float, Field(ge=1e-6, le=1e6)]

MIN_NOISE_MULTIPLIER = 0.1
MAX_NOISE_MULTIPLIER = 1e9
CURVE_NORMS = tuple(10 ** (step / 8) for step in range(-16, 17))
"""In units of the bound."""


class Event(Frozen):
    """Noise on a Poisson sample, `steps` times: all that epsilon depends on."""

    distribution: Distribution = "gaussian"
    """Laplace noise goes with a bound on the L1 norm. The multiplier is of either's deviation."""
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


class Release(Event):
    """A sum over the patients of one part. `mechanisms.py` explains the last four fields."""

    statistic: Statistic
    part: Part = "training"
    bound: Bound
    curve: tuple[Length, ...] | None = Field(default=None, min_length=33, max_length=33)
    adaptive: bool = False
    unit: Unit = "patient"
    bands: tuple[Band, ...] = Field(default=(1.0,), min_length=1, max_length=64)

    if TYPE_CHECKING:  # pydantic adds it, unknown to pyright

        def __hash__(self) -> int: ...

    @model_validator(mode="after")
    def _check_mechanism(self) -> Self:
        shaped = self.curve is not None or self.adaptive or self.is_correlated
        if self.statistic != "gradients" and (shaped or self.unit == "registry"):
            raise ValueError("Only gradients take a curve, votes, bands or another unit")
        if self.unit == "registry" and shaped:
            raise ValueError("Whole-registry clipping takes no curve, votes or bands")
        if self.distribution == "laplace" and (
            self.statistic not in COUNTS or self.sampling_rate < 1
        ):
            raise ValueError("Laplace noise is for unsampled counts, which have a bound in L1")
        if list(self.bands) != sorted(self.bands, reverse=True):
            raise ValueError("Bands that rise would make the noise grow without limit")
        return self

    @property
    def is_correlated(self) -> bool:
        return len(self.bands) > 1

    @property
    def event(self) -> Event:
        """What this release is charged as."""
        # One patient can turn a whole registry's vector round, whether or not they are sampled.
        whole = self.unit == "registry"
        return Event.model_construct(
            distribution=self.distribution,
            sampling_rate=1.0 if whole else self.sampling_rate,
            noise_multiplier=self.noise_multiplier / (2 if whole else 1),
            steps=math.ceil(self.steps / len(self.bands)),
        )

    def __str__(self) -> str:
        features = {
            f"{self.distribution.capitalize()} noise": True,
            f"correlated over {len(self.bands)} steps": self.is_correlated,
            "shaped clipping": self.curve is not None,
            "an adaptive bound": self.adaptive,
            "clipped for the whole registry": self.unit == "registry",
        }
        return ", ".join(feature for feature, holds in features.items() if holds)


class Plan(Frozen):
    noise: Noise
    colluders: int = Field(ge=1)
    delta: Delta
    held_back: HeldBack
    local_steps: int = Field(ge=1, le=1000)
    quantise: Bits | None = None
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
        if self.quantise and self.masked:
            raise ValueError(
                "Masked shares cannot be quantised, since they must cancel exactly. Use local noise"
            )
        if self.noise == "shared" and any(r.distribution == "laplace" for r in self.releases):
            raise ValueError(
                "Shares of Laplace noise do not add up to Laplace noise. Use local or central noise"
            )
        if self.noise == "central" and self.is_correlated:
            raise ValueError(
                "Correlated noise needs a lasting secret, which only registries keep. Use "
                "shared or local noise"
            )
        return self

    @property
    def by_statistic(self) -> dict[Statistic, Release]:
        return {release.statistic: release for release in self.releases}

    @property
    def by_part(self) -> list[list[Release]]:
        parts = dict.fromkeys(release.part for release in self.releases)
        return [[release for release in self.releases if release.part == part] for part in parts]

    @property
    def is_correlated(self) -> bool:
        return any(release.is_correlated for release in self.releases)

    def bits(self, release: Release) -> int | None:
        return self.quantise if release.statistic == "gradients" else None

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

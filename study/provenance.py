"""How a model was made, and so what may be done with it."""

from typing import Literal

from .frozen import Frozen
from .guarantee import Guarantee


class Released(Frozen):
    """One line of the plan."""

    statistic: str
    part: str
    steps: int
    sampling_rate: float
    bound: float
    noise_multiplier: float


class Ancestor(Frozen):
    """An earlier model that a study went on from."""

    name: str
    sha256: str
    guarantee: Guarantee
    cohorts: tuple[str, ...] | None
    held_back: float
    """The share of those cohorts that it was not trained on."""


class Provenance(Frozen):
    kind: Literal["federated", "simulated", "adapted"]
    """Only a federated model carries its guarantee."""
    guarantee: Guarantee
    releases: tuple[Released, ...]
    registries: dict[str, str | None]
    """With their fingerprints, if they are real."""
    ancestors: tuple[Ancestor, ...] = ()

    def made_local(self) -> "Provenance":
        """Return that of a model which has since been fitted to exact records."""
        return self.model_copy(update={"kind": "adapted"})

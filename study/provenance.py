"""How a model was made, and so what may be done with it."""

from typing import Literal

from pydantic import Field

from .frozen import Frozen
from .guarantee import Guarantee

_STATISTICS = {
    "patients": "the number of patients",
    "labels": "counts of each code",
    "words": "counts of words",
    "events": "counts of event codes",
    "means": "means of the table's columns",
    "tables": "tables of counts",
    "gradients": "updates to the model",
    "retained": "accuracy during training",
    "quality": "results on held-back patients",
}


def name_statistic(statistic: str) -> str:
    return _STATISTICS.get(statistic, statistic)


class Released(Frozen):
    """One line of the plan."""

    statistic: str
    part: str
    steps: int
    sampling_rate: float
    bound: float
    noise_multiplier: float
    method: str


class Ancestor(Frozen):
    """An earlier model that a study went on from."""

    name: str
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    guarantee: Guarantee
    cohorts: tuple[str, ...] | None
    held_back: float
    """The share of those cohorts that it was not trained on."""

    def may_have_read(self, cohorts: tuple[str, ...] | None) -> bool:
        """None stands for all that there were at the time."""
        return not (cohorts and self.cohorts and set(cohorts).isdisjoint(self.cohorts))

    def __str__(self) -> str:
        """How a proposal names it."""
        return f"{self.name} ({self.sha256})"


class Provenance(Frozen):
    kind: Literal["federated", "simulated", "adapted", "recalibrated"]
    """Only a federated model carries its guarantee."""
    guarantee: Guarantee
    releases: tuple[Released, ...]
    registries: dict[str, str | None]
    """With their fingerprints, if they are real."""
    ancestors: tuple[Ancestor, ...] = ()

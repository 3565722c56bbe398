"""What is stored of a sweep: the outline of all of its runs, and the record of each that ends."""

from typing import Annotated, Literal

from pydantic import StringConstraints

from ..study.fields import Noise
from ..study.frozen import Frozen
from ..study.guarantee import Guarantee
from ..study.schema import Abstention
from .scenarios import Scenario

FORMAT = 1

Setting = str | int | float | None
Figures = dict[str, int | float | None]
FileName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9_.-]*$", max_length=150)]


class Variant(Frozen):
    """One combination of everything but epsilon and noise."""

    settings: dict[str, Setting]
    """Only those that differ within the sweep."""
    scenario: Scenario
    patients: dict[str, int]
    """At each registry, whether it takes part or not."""
    delta: float
    colluders: int

    @property
    def label(self) -> str:
        return label_settings(self.settings)

    @property
    def members(self) -> dict[str, int]:
        return {name: size for name, size in self.patients.items() if name != self.scenario.without}


def label_settings(settings: dict[str, Setting], *omitted: str) -> str:
    shown = {key: v for key, v in settings.items() if v is not None and key not in omitted}
    return ", ".join(f"{key}={str(value).removesuffix('.0')}" for key, value in shown.items())


class Entry(Frozen):
    """A run that is planned."""

    fingerprint: FileName
    """Of all that decides its results."""
    name: FileName
    variant: int
    """Its place among the outline's."""
    epsilon: float
    noise: Noise
    repeat: int
    baseline: Literal["pooled", "alone"] | None = None
    registry: str | None = None
    """The one that trains alone."""


class Recipe(Frozen):
    """What it takes to repeat a sweep."""

    call: str
    """The command, or the call in Python."""
    study: str
    """As TOML."""
    inputs: dict[str, str]
    """The SHA-256 of each."""
    versions: dict[str, str]


class Outline(Frozen):
    format: Literal[1] = FORMAT
    name: str
    scored_on: str
    abstention: Abstention | None
    recipe: Recipe
    variants: tuple[Variant, ...]
    entries: tuple[Entry, ...]
    refused: dict[str, str]
    """Combinations that were not run, with the reasons."""


class Score(Frozen):
    registry: str | None
    """Whose own test patients these are. None for everyone's."""
    task: str
    figures: Figures


class Finished(Frozen):
    """A run that has ended."""

    format: Literal[1] = FORMAT
    model: FileName | None
    """Its folder under `models/`."""
    guarantee: Guarantee | None
    """None without noise."""
    seconds: float
    figures: Figures
    """Of the run as a whole."""
    scores: tuple[Score, ...]
    device: str
    worker: str

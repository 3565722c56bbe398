"""The file of thresholds that a model is judged by, and the verdict."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from ..models.quality import Share
from ..models.saved import Model
from ..study.errors import EpsiloError
from ..study.fields import Name
from ..study.frozen import Frozen
from ..study.kinds import Column
from ..study.tasks import Code
from ..study.toml_files import read_toml
from ..study.validation import validate
from .outcomes import Metric


class Requirement(Frozen):
    """The least that each figure's lower confidence bound may be."""

    tasks: tuple[Name, ...] | None = Field(default=None, min_length=1)
    """By default each task. `all tasks` is the record as a whole."""
    groups: bool = False
    """Whether it holds in each registry and subgroup too."""
    accuracy: Share | None = None
    coverage: Share | None = None
    precision: Share | None = None
    recall: Share | None = None
    jaccard: Share | None = None

    @model_validator(mode="after")
    def _require_something(self) -> Self:
        if not self.figures:
            raise ValueError(f"Give at least one of {', '.join(get_args(Metric))}")
        return self

    @property
    def figures(self) -> dict[Metric, float]:
        given = {metric: getattr(self, metric) for metric in get_args(Metric)}
        return {metric: least for metric, least in given.items() if least is not None}


class Comparison(Frozen):
    tolerance: Share = 0.01
    """The most that a task's accuracy may fall overall, even if that could be luck. It is also
    the most by which precision may clearly miss the model's own target."""


class Drift(Frozen):
    """The largest changes that are let pass, however sure they are."""

    words: Share = 0.05
    codes: Share = 0.05
    coverage: Share = 0.05
    confidence: Share = 0.02
    accuracy: Share = 0.01


class Fitness(Frozen):
    select: dict[Name, Annotated[tuple[Code, ...], Field(min_length=1)]] = Field(min_length=1)
    """The patients that a piece of research wants: for each task, the codes."""
    recall: Share = 0.9
    precision: Share = 0.9
    imbalance: float = Field(default=0.1, gt=0, le=10)


class Gates(Frozen):
    format: Literal[1] = 1
    confidence: float = Field(default=0.95, ge=0.5, le=0.999)
    by: tuple[Column, ...] | None = Field(default=None, max_length=20)
    smallest_group: int = Field(default=30, ge=1)
    """Patients. A smaller group is reported, and not held to a requirement."""
    require: tuple[Requirement, ...] = Field(default=(), max_length=200)
    comparison: Comparison = Comparison()
    drift: Drift = Drift()
    fitness: Fitness | None = None


def load_gates(path: str | Path) -> Gates:
    if not (given := read_toml(Path(path))):
        raise EpsiloError(f"{path}: This sets no threshold. Add one, such as a [[require]] table.")
    return validate(Gates, given, source=path)


class Check(Frozen):
    gate: Literal["target", "require", "comparison", "fitness", "drift"]
    subject: str
    result: Literal["passed", "failed", "not judged"]
    finding: str


class Verdict(Frozen):
    passed: bool
    model: str
    against: str | None = None
    data: tuple[str, ...]
    """These three are SHA-256 hashes."""
    epsilon: float
    """Of the study that made the model."""
    thresholds: Gates
    checks: tuple[Check, ...]


def conclude(
    gates: Gates, model: Model, data: Iterable[str], checks: Iterable[Check], against: Model | None
) -> Verdict:
    checks = tuple(checks)
    return Verdict(
        passed=all(check.result != "failed" for check in checks),
        model=model.sha256,
        against=against and against.sha256,
        data=tuple(data),
        epsilon=model.provenance.guarantee.public,
        thresholds=gates,
        checks=checks,
    )


def rate(passed: object) -> Literal["passed", "failed"]:
    return "passed" if passed else "failed"

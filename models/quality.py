"""What a model knows of its own quality: how sure it may be, and when it may code alone."""

from typing import Annotated

from pydantic import Field

from ..study.frozen import Frozen
from ..study.schema import StudyFile

Share = Annotated[float, Field(ge=0, le=1)]

TOGETHER = "all tasks"
"""Stands where a task's name would, for a record whose every code must be right."""

NOT_ASSESSED = (
    "This model has not been evaluated, so its confidence is not calibrated and it codes nothing "
    "automatically. Run `epsilo recalibrate`, or a study that evaluates it."
)
NOT_MEASURED = "This model has not been evaluated. Run `epsilo evaluate` on records of your own."
MEASURED = (
    "Measured on held-back patients. Each figure has its 95% interval, which includes the noise. "
    "Risks are ranked in eight bins, so a C-index or an AUROC is only near the exact one."
)
TABLES = (
    "The tables and their plots are among the model's files. Each figure has a 95% interval for "
    "the noise, which says how far it may be from the registries' exact one."
)


def name_fields(study: StudyFile) -> list[str]:
    """A field is a task, or all of them together if there are several."""
    if study.family != "class":
        return []
    return [*study.tasks, TOGETHER] if len(study.tasks) > 1 else [*study.tasks]


class Estimate(Frozen):
    """A figure with its 95% interval."""

    value: Share
    low: Share
    high: Share

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


class Figures(Frozen):
    """Each is None where there is nothing to measure it on."""

    accuracy: Estimate | None = None
    macro_f1: Estimate | None = None
    macro_f1_codes: int = 0
    """How many codes that is the mean over."""
    calibration_error: Estimate | None = None
    coverage: Estimate | None = None
    """The share that is coded automatically."""
    retained_accuracy: Estimate | None = None
    """The accuracy of those."""


class Point(Frozen):
    """Of the curve of accuracy against coverage, as the least sure records are left out."""

    coverage: Share
    accuracy: Share


class Reliability(Frozen):
    """Of one task, or of all together. A chance is the coder's own, uncalibrated, probability."""

    patients: int
    """About how many it was measured on."""
    figures: Figures
    curve: tuple[Point, ...]
    calibration: tuple[tuple[Share, Share], ...] = Field(min_length=1, max_length=1000)
    """Rising chances, each with how often the code is then right."""
    target: Share
    threshold: Annotated[float, Field(gt=0, le=1)] | None
    """The least chance that is coded automatically."""
    reason: str = Field(default="", max_length=1000)
    """Why none is, if there is no threshold."""


TITLES = {
    "c_index": "C-index",
    "auroc": "AUROC",
    "micro_f1": "Micro-F1",
    "macro_f1": "Macro-F1",
    "intervals_held": "Intervals that hold",
}


class Measures(Frozen):
    """Of a task that gives no one code. A figure is None if it does not apply or cannot be told."""

    patients: int
    records: int | None = None
    c_index: Estimate | None = None
    auroc: Estimate | None = None
    """The mean over the codes."""
    micro_f1: Estimate | None = None
    macro_f1: Estimate | None = None
    intervals_held: Estimate | None = None
    mean_error: float | None = None
    """Of a table's cells, in patients or in survival."""

    @property
    def estimates(self) -> dict[str, Estimate]:
        return {name: own for name in TITLES if (own := getattr(self, name))}

    def __str__(self) -> str:
        figures = [f"{TITLES[name]} {own}" for name, own in self.estimates.items()]
        figures += [] if self.mean_error is None else [f"Mean error {self.mean_error:.3g}"]
        return "; ".join(figures) or "Too few to tell"


class Assessment(Frozen):
    confidence: Share
    """With which each threshold meets its target."""
    tasks: dict[str, Reliability]
    """In the study's order, and then `TOGETHER` if there are several."""
    measures: dict[str, Measures] = {}
    """In place of `tasks`, for the other kinds."""

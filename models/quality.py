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


def name_fields(study: StudyFile) -> list[str]:
    """A field is a task, or all of them together if there are several."""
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


class Assessment(Frozen):
    confidence: Share
    """With which each threshold meets its target."""
    tasks: dict[str, Reliability]
    """In the study's order, and then `TOGETHER` if there are several."""

"""Who takes part in a simulated study, with which patients, and what goes wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field

from ..records.patients import Grouping, Indices
from ..study.errors import EpsiloError
from ..study.fields import MAX_REGISTRIES
from ..study.frozen import Frozen
from .dealing import Dealt, deal_by_label, deal_by_size, deal_evenly, thin


def _read_split(split: str) -> tuple[str, float, str | None]:
    """Return the kind, the Dirichlet concentration and the task."""
    try:
        match split.split(":"):
            case ["column" | "even" as kind]:
                return kind, math.inf, None
            case ["labels" | "sizes" as kind, alpha] if 0.01 <= float(alpha) <= 1e6:
                return kind, float(alpha), None
            case ["labels", alpha, task] if 0.01 <= float(alpha) <= 1e6:
                return "labels", float(alpha), task
    except ValueError:
        pass
    raise ValueError(
        f"{split!r:.60} is no split. Give column, even, sizes:A, labels:A or labels:A:TASK, with "
        "an A from 0.01 (very uneven) up, like labels:0.5"
    )


Split = Annotated[str, AfterValidator(lambda split: _read_split(split) and split)]
Registries = Annotated[int, Field(ge=1, le=MAX_REGISTRIES, strict=True)]
Share = Annotated[float, Field(gt=0, le=1)]
DropOuts = Annotated[int, Field(ge=0, lt=MAX_REGISTRIES)]
Fault = Literal["none", "labels", "reversed"]


class Scenario(Frozen):
    split: Split
    registries: Registries
    """Unless a column names them."""
    share: Share = 1.0
    """Of the training patients."""
    drop_outs: DropOuts = 0
    """How many registries leave for good, each at a round of its own."""
    faulty: Fault = "none"
    """What is wrong with the largest registry."""
    without: str | None = None
    """A registry that stays out. Its patients are still scored."""


@dataclass(frozen=True)
class Population:
    """Records, as far as dealing needs to know them."""

    grouping: Grouping
    named: Dealt | None
    """As a column deals them."""
    labels: Callable[[str | None], Indices]
    """Gives each record's class in a task, or in the first."""

    def deal(self, scenario: Scenario, seed: int) -> Dealt:
        kind, concentration, task = _read_split(scenario.split)
        grouping, registries = self.grouping, scenario.registries
        if kind == "column":
            if self.named is None:
                raise EpsiloError("split: No column names the registries. Give --registry-column.")
            return self.named
        if kind == "even":
            return deal_evenly(grouping, registries)
        if kind == "sizes":
            return deal_by_size(grouping, registries, concentration=concentration, seed=seed)
        labels = self.labels(task)
        return deal_by_label(grouping, labels, registries, concentration=concentration, seed=seed)


@dataclass(frozen=True)
class Allotment:
    """Each registry's own records."""

    training: Dealt
    testing: Dealt
    """Empty if no test record has a registry."""
    patients: dict[str, int]


def allot(
    training: Population, testing: Population | None, scenario: Scenario, seed: int
) -> Allotment:
    grouping = training.grouping
    dealt = thin(training.deal(scenario, seed), grouping, share=scenario.share, seed=seed)
    patients = {name: len(np.unique(grouping.owners[own])) for name, own in dealt.items()}
    if testing is None:
        return Allotment(dealt, {}, patients)
    by_key = {name.lower(): own for name, own in testing.deal(scenario, seed).items()}
    own = {name: by_key.get(name.lower(), np.empty(0, np.int64)) for name in dealt}
    return Allotment(dealt, own, patients)

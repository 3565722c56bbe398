"""The study file as pydantic models. A study is data, never code."""

import math
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from .coders import Attachments, Linear, Model, Network, Options
from .combinations import check_combination, fill_defaults
from .data import Data
from .errors import suggest
from .fields import (
    MAX_STEPS,
    Bits,
    Bound,
    Delta,
    Epsilon,
    HeldBack,
    Name,
    Noise,
    Overlap,
    Remark,
    SamplingRate,
    Target,
)
from .filters import Filter
from .frozen import Frozen, refuse_key
from .kinds import Family
from .names import column_key
from .tasks import Task

OWN_STRATEGY = "nesterov"

_OUTPUTS = "_confidence", "_status", "_runners_up"
_KEPT_NAMES = "all tasks", "record", "record_confidence", "record_status", "model_sha256"


class Training(Frozen):
    rounds: int = Field(default=40, ge=0, le=MAX_STEPS)
    """With none, the study only evaluates the model that it starts from."""
    local_steps: int = Field(default=1, ge=1, le=1000)
    sampling_rate: SamplingRate = 1.0
    clip: Bound = 0.15
    learning_rate: float | None = Field(default=None, gt=0, le=1e6)
    """By default it follows from the plan and the noised number of patients."""
    momentum: float = Field(default=0.85, ge=0, lt=1)
    held_back: HeldBack = 0.1
    strategy: Name = OWN_STRATEGY
    strategy_options: Options = {}
    quantise: Bits | None = None

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @model_validator(mode="after")
    def _limit_steps(self) -> Self:
        if self.rounds * self.local_steps > MAX_STEPS:
            raise ValueError(f"rounds times local_steps is over {MAX_STEPS:,}. Lower either")
        if self.strategy_options and self.strategy == OWN_STRATEGY:
            raise ValueError("strategy_options are for another strategy. Name one, or remove them")
        if self.held_back > 0.5 and self.rounds:
            raise ValueError("held_back is at most 0.5, unless rounds is 0. Lower it")
        return self


class Privacy(Frozen):
    epsilon: Epsilon
    delta: Delta = 1e-7
    noise: Noise = "shared"
    mechanism: Name = "gaussian"
    colluders: int = Field(default=1, ge=1)
    """How many registries may pool what they know. One already knows its own noise."""
    overlap: Overlap = 1
    """Epsilon holds for a patient who is in this many of the registries."""

    if TYPE_CHECKING:  # pydantic adds it, unknown to pyright

        def __hash__(self) -> int: ...

    @field_validator("epsilon")
    @classmethod
    def _limit_epsilon(cls, epsilon: float) -> float:
        if 1000 < epsilon < float("inf"):
            raise ValueError("Give at most 1000, or inf for no noise")
        return epsilon


class Abstention(Frozen):
    accuracy: Target = 0.98
    """Of what is coded automatically, for each task and for all together."""
    tasks: dict[Name, Target] = {}
    """Other targets, for some tasks."""
    confidence: float = Field(default=0.95, ge=0.5, le=0.999)
    method: Literal["thresholds", "classifier"] = "thresholds"

    def target(self, task: str) -> float:
        return self.tasks.get(task, self.accuracy)


class Federation(Frozen):
    registries: tuple[Name, ...] | None = Field(default=None, min_length=1)
    """By default, every enrolled registry."""
    min_registries: int | None = Field(default=None, ge=1)
    """The fewest with which a round may go on. By default it waits for all."""
    deadline: float = Field(default=600, gt=0, le=1e7)
    """Seconds after which a round goes on without the late, if `min_registries` allows."""


class StudyFile(Frozen):
    """What a user writes."""

    format: Literal[1] = 1
    name: Name
    purpose: Remark = None
    irb: Remark = None
    agreement: Remark = None
    data: Data
    tasks: dict[Name, Task] = Field(min_length=1, max_length=100)
    model: Model = Linear()
    training: Training = Training()
    privacy: Privacy
    abstention: Abstention = Abstention()
    federation: Federation = Federation()

    @model_validator(mode="before")
    @classmethod
    def _default_by_kind(cls, given: Any) -> Any:
        return fill_defaults(given)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        check_combination(self)
        return self

    @model_validator(mode="after")
    def _keep_columns_apart(self) -> Self:
        inputs = {column_key(self.data.patient), column_key(self.data.text)}
        if len(inputs) < 2:
            raise ValueError("data.patient and data.text name one column. Give each its own")
        for task, column in self.label_columns.items():
            if inputs & {column_key(task), column_key(column)}:
                raise ValueError(f"Task {task!r} is named like the patient or text column")
        if any(column_key(own.column) in inputs for own in self.data.filter.conditions):
            raise ValueError("data.filter reads the patient or text column. Give it another")
        return self

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        for name in self.abstention.tasks:
            if name not in self.tasks:
                raise ValueError(
                    f"abstention.tasks: {name!r} is no task. {suggest(name, self.tasks)}"
                )
        if sum(task.screen is not None for task in self.tasks.values()) > 1:
            raise ValueError("Two tasks have a screen key. Keep one")
        trains = self.training.rounds or self.family == "counts"
        if not (trains or self.training.held_back):
            raise refuse_key(
                "training", "With no rounds and nobody held back, there is nothing to do"
            )
        if not trains and self.model.start is None:
            raise ValueError("With training.rounds = 0, model.start must name a model to evaluate")
        outputs = [f"{task}{end}" for task in self.tasks for end in _OUTPUTS]
        if taken := [name for name in self.tasks if name in (*outputs, *_KEPT_NAMES)]:
            raise ValueError(
                f"Predictions have their own use for the name {taken[0]!r}. Rename the task, and "
                "give its column with the column key"
            )
        return self

    @property
    def abstaining_classes(self) -> int:
        return len(self.tasks) if self.abstention.method == "classifier" else 0

    @property
    def family(self) -> Family:
        return next(iter(self.tasks.values())).family

    @property
    def is_composite(self) -> bool:
        """Whether its model is put together from encoders and heads, and is no report coder."""
        coder = self.family == "class" and self.data.is_text_only
        return self.family != "counts" and (not coder or isinstance(self.model, Network))

    def unfiltered(self) -> Self:
        return self.model_copy(update={"data": self.data.model_copy(update={"filter": Filter()})})

    @property
    def label_columns(self) -> dict[str, str]:
        """Of the tasks whose codes are read from a column."""
        tasks = self.tasks.items()
        return {name: task.column or name for name, task in tasks if task.codes and not task.within}

    @property
    def outcome_columns(self) -> list[str]:
        followed = (name for task in self.tasks.values() for name in (task.time, task.event))
        return [*self.label_columns.values(), *filter(None, followed)]

    @property
    def columns(self) -> list[str]:
        """All that the study reads. Who a patient is, each registry says for itself."""
        filtered = (condition.column for condition in self.data.filter.conditions)
        return list(dict.fromkeys([*self.data.inputs, *self.outcome_columns, *filtered]))

    def count_groups(self, task: Task) -> int:
        return math.prod(len(self.data.levels[name].codes) for name in task.by)

    @property
    def tallies(self) -> list[int]:
        """For each task, how many values its label may take."""
        return [
            len(task.code_list.codes) or self.count_groups(task) * task.exits
            for task in self.tasks.values()
        ]


class Study(StudyFile):
    """A study file with its attachments."""

    attachments: Attachments = Attachments()

    def starting_from(self, start: str | None) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update={"start": start})})

    def with_weights(self, weights: bytes | None) -> Self:
        attachments = self.attachments.model_copy(update={"weights": weights})
        return self.model_copy(update={"attachments": attachments})

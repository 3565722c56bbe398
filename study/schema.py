"""The study file as pydantic models. A study is data, never code."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from .coders import Attachments, Linear, Model, Network, Options
from .codes import BUILT_IN, CodeList, UnreadableCode, code_key, label_key, list_labels
from .combinations import check_combination, fill_defaults
from .errors import suggest
from .frozen import Frozen
from .kinds import KEYS, Bounds, Cases, Column, Events, Family, Grid, Kind, list_ancestors
from .names import column_key

Noise = Literal["shared", "local", "central"]
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w .-]*$", max_length=100)]
Cohort = Annotated[Name, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
Remark = Annotated[str | None, Field(max_length=5000)]
Epsilon = Annotated[float, Field(ge=0.01)]
Delta = Annotated[float, Field(ge=1e-12, le=0.01)]
SamplingRate = Annotated[float, Field(ge=1e-6, le=1)]
Bound = Annotated[float, Field(ge=1e-6, le=1e6)]
Overlap = Annotated[int, Field(ge=1, le=5)]
HeldBack = Annotated[float, Field(ge=0, le=1)]
Bits = Literal[8, 16]
Target = Annotated[float, Field(ge=0.5, lt=1)]

MAX_CODES = 20_000
MAX_STEPS = 1_000_000
MAX_REGISTRIES = 200
OWN_STRATEGY = "nesterov"

_HOW_MANY = f"List from 2 to {MAX_CODES:,} labels, none of them blank"
_OUTPUTS = "_confidence", "_status", "_runners_up"
_KEPT_NAMES = "all tasks", "record", "record_confidence", "record_status", "model_sha256"


def _check_changes(changes: dict[str, str]) -> dict[str, str]:
    first: dict[str, str] = {}
    for old, new in changes.items():
        if code_key(changes[rival := first.setdefault(code_key(old), old)]) != code_key(new):
            raise ValueError(f"{rival!r} and {old!r} are one code, but become two. Remove one")
    return changes


def _check_codes(codes: Any) -> Any:
    if isinstance(codes, str):
        if codes not in BUILT_IN:
            raise ValueError(f"No built-in list has this name. {suggest(codes, BUILT_IN)}")
        return codes
    if not isinstance(codes, list | tuple) or any(type(c) not in (str, int) for c in codes):
        raise ValueError("Give a built-in list's name, or a list of texts or whole numbers")
    labels = tuple(str(code).strip() for code in codes)
    if not 1 <= len(labels) <= MAX_CODES or not all(labels):
        raise ValueError(_HOW_MANY)
    if len({label_key(label) for label in labels}) < len(labels):
        raise ValueError("Two labels are the same but for case or spacing. Remove one")
    return labels


def _list_codes(codes: str | tuple[str, ...]) -> CodeList:
    return BUILT_IN[codes] if isinstance(codes, str) else list_labels(codes)


def _refuse_key(key: str, message: str) -> PydanticCustomError:
    return PydanticCustomError("bad_key", "{message}", {"key": key, "message": message})


Codes = Annotated[str | tuple[str, ...], BeforeValidator(_check_codes)]
"""The name of a built-in list, or the labels themselves."""
Code = Annotated[str, BeforeValidator(lambda code: str(code) if type(code) is int else code)]
Changes = Annotated[dict[str, Code], Field(max_length=MAX_CODES), AfterValidator(_check_changes)]


class _Range(Frozen):
    min: int = Field(default=0, ge=0, le=9999)
    max: int = Field(default=9999, ge=0, le=9999)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max, so no record would be used. Swap them")
        return self

    def __str__(self) -> str:
        return f"{self.min} to {self.max}" if self.max < 9999 else f"{self.min} or more"


class Years(_Range):
    column: Column = "date"


class Ages(_Range):
    column: Column = "age"


class Sites(Frozen):
    codes: tuple[str, ...] = Field(min_length=1, max_length=400)
    """Sites, or single subsites."""
    column: Column = "site"

    @field_validator("codes")
    @classmethod
    def _spell(cls, codes: tuple[str, ...]) -> tuple[str, ...]:
        for code in codes:
            try:
                if BUILT_IN["icd-o-3-site"].read(code) is None:
                    raise UnreadableCode("is blank")
            except UnreadableCode as error:
                raise ValueError(f"{code[:40]!r} {error}") from None
        return tuple(map(code_key, codes))

    def __str__(self) -> str:
        return ", ".join(self.codes)


class Filter(Frozen):
    """A record is used only if it meets every condition."""

    year: Years | None = None
    age: Ages | None = None
    site: Sites | None = None

    @property
    def conditions(self) -> list[Years | Ages | Sites]:
        return [condition for condition in (self.year, self.age, self.site) if condition]

    def __str__(self) -> str:
        return "; ".join(f"{name} {condition}" for name, condition in self if condition)


class Data(Frozen):
    dataset: Name
    patient: Column = "patient_id"
    text: Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)] = "text"
    """Blank if no text is read, which is the default where there are other inputs."""
    numeric: dict[Column, Bounds] = Field(default={}, max_length=1000)
    categorical: dict[Column, Codes] = Field(default={}, max_length=1000)
    events: Events | None = None
    cases: Cases | None = None
    cohorts: tuple[Cohort, ...] | None = Field(default=None, min_length=1, max_length=1000)
    """By default, all that a registry has when it approves."""
    filter: Filter = Filter()

    @model_validator(mode="before")
    @classmethod
    def _default_to_no_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.keys() & {"numeric", "categorical", "events"}:
            return {"text": ""} | given
        return given

    @cached_property
    def levels(self) -> dict[str, CodeList]:
        return {name: _list_codes(codes) for name, codes in self.categorical.items()}

    @property
    def table(self) -> list[str]:
        return [*self.numeric, *self.categorical]

    @property
    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.table or self.events)

    @property
    def inputs(self) -> list[str]:
        """The columns that a prediction needs."""
        further = (own.columns for own in (self.events, self.cases) if own)
        return [*filter(None, [self.text]), *self.table, *(c for own in further for c in own)]


class Task(Frozen):
    kind: Kind = "class"
    codes: Codes | None = None
    edition: str | None = None
    column: Column | None = None
    descriptions: str | None = None
    recode: Changes = {}
    """Codes of another edition, and what each became."""
    screen: Code | None = None
    """Makes this the screening task: the others apply only to records with this label."""

    parents: dict[str, Code] = Field(default={}, max_length=MAX_CODES)
    within: int | None = Field(default=None, ge=1, le=100_000)
    """The labels are the events of so many days after the inputs end."""
    threshold: float = Field(default=0.3, ge=0.001, le=0.999)
    """The least chance at which a code is given."""
    time: Column | None = None
    event: Column | None = None
    intervals: Grid = ()
    by: tuple[Column, ...] = Field(default=(), max_length=8)

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        required, optional = KEYS[self.kind]
        for key, field in type(self).model_fields.items():
            is_given = getattr(self, key) != field.default
            if is_given and key not in ("kind", *required, *optional):
                kinds = " or ".join(repr(k) for k, own in KEYS.items() if key in sum(own, ()))
                raise _refuse_key(key, f"This is for a task whose kind is {kinds}. Remove it")
        for key in required:
            if not getattr(self, key):
                raise _refuse_key(key, "This key is required. Add it")
        if self.kind == "class" and len(self.code_list.codes) < 2:
            raise _refuse_key("codes", _HOW_MANY)
        if self.within and self.column:
            raise _refuse_key("column", "With within, the labels are events. Remove this key")
        return self

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        for code in (*self.parents, *self.parents.values()):
            if code not in self.code_list.positions:
                raise _refuse_key("parents", f"{code[:40]!r} is not among the codes. Add it")
            list_ancestors(code, self.parents)
        if self.kind == "labels":
            for code in self.code_list.codes:
                if ";" in code or "|" in code:
                    raise _refuse_key("codes", f"{code[:40]!r} holds a separator. Rename it")
        return self

    @model_validator(mode="after")
    def _check_edition(self) -> Self:
        if self.edition not in (None, known := self.code_list.edition):
            remedy = f"The built-in one is {known!r}" if known else "Only built-in lists have one"
            raise ValueError(f"Unknown edition {self.edition!r}. {remedy}")
        return self

    @model_validator(mode="after")
    def _check_recode(self) -> Self:
        for new in self.recode.values():
            try:
                self.code_list.read(new)
            except UnreadableCode as error:
                raise ValueError(f"In recode, {new[:40]!r} {error}") from None
        return self

    @model_validator(mode="after")
    def _check_screen(self) -> Self:
        try:
            if self.screen is not None and self.code_list.read(self.screen) is None:
                raise UnreadableCode("is blank")
        except UnreadableCode as error:
            raise ValueError(f"screen, {self.screen!r:.40}, {error}") from None
        return self

    @cached_property
    def code_list(self) -> CodeList:
        return _list_codes(self.codes or ())

    @property
    def family(self) -> Family:
        return "counts" if self.kind in ("incidence", "kaplan-meier") else self.kind

    @property
    def exits(self) -> int:
        """The ways for follow-up to end: censored or not in each interval, or after the last."""
        return 2 * len(self.intervals) - 1 if self.intervals else 1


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
            raise _refuse_key(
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

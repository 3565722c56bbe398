"""The kinds of task, and the inputs other than text that a study may read."""

import datetime
import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from .frozen import Frozen

Column = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Kind = Literal["class", "survival", "labels", "incidence", "kaplan-meier"]
Family = Literal["class", "survival", "labels", "counts"]
"""A study's tasks are all of one."""

MAX_CELLS = 200_000
FEW_CODES = 32
"""A list this short is kept whole, and each of its codes gets a column in predictions."""

_FOLLOW_UP = "time", "event", "intervals"
KEYS: Mapping[Kind, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "class": (("codes",), ("edition", "column", "descriptions", "recode", "screen")),
    "survival": (_FOLLOW_UP, ()),
    "labels": (
        ("codes",),
        ("edition", "column", "descriptions", "recode", "parents", "within", "threshold"),
    ),
    "incidence": (("by",), ()),
    "kaplan-meier": (_FOLLOW_UP, ("by",)),
}
"""Those that a task of each kind must have, and those that it may."""

OmopTable = Literal["drug_exposure", "condition_occurrence", "procedure_occurrence"]
_OMOP: Mapping[OmopTable, tuple[str, str]] = {
    "drug_exposure": ("drug_concept_id", "drug_exposure_start_date"),
    "condition_occurrence": ("condition_concept_id", "condition_start_date"),
    "procedure_occurrence": ("procedure_concept_id", "procedure_date"),
}
_DEEPEST = 32


def _require_pair(given: Any) -> Any:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError("Give the least and the greatest value, like [0, 100]")
    return given


def _require_rising(values: tuple[float, ...]) -> tuple[float, ...]:
    if any(later - earlier < 1e-9 for earlier, later in itertools.pairwise(values)):
        raise ValueError("Each value must be above the one before. Put them in rising order")
    return values


def _require_grid(edges: tuple[float, ...]) -> tuple[float, ...]:
    if edges and (len(edges) < 2 or edges[0] != 0):
        raise ValueError("Give 0 and then the end of each interval, like [0, 365, 730]")
    return _require_rising(edges)


_Number = Annotated[float, Field(ge=-1e15, le=1e15, strict=True)]
Bounds = Annotated[
    tuple[_Number, _Number], BeforeValidator(_require_pair), AfterValidator(_require_rising)
]
Grid = Annotated[tuple[_Number, ...], Field(max_length=201), AfterValidator(_require_grid)]


class Events(Frozen):
    """A long table with a row for each event. A patient's rows become one record."""

    code: Column = "code"
    date: Column = "date"
    omop: tuple[OmopTable, ...] = ()
    """Tables whose standard columns stand in for `code` and `date`."""
    before: datetime.date | None = None
    index: Column | None = None
    """Holds each patient's own date, in place of `before`."""
    latest: int = Field(default=256, ge=1, le=20_000)

    @model_validator(mode="after")
    def _take_one_cut(self) -> Self:
        if self.before and self.index:
            raise ValueError("before and index both say where the inputs end. Keep one")
        return self

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each column of codes, with that of their dates."""
        return [_OMOP[table] for table in dict.fromkeys(self.omop)] or [(self.code, self.date)]

    @property
    def columns(self) -> list[str]:
        return [*itertools.chain(*self.pairs), *filter(None, [self.index])]


class Cases(Frozen):
    """Lets each report be coded in the light of its tumor's earlier ones."""

    date: Column = "date"
    tumor: Column | None = None
    """Without it, all of a patient's reports are of one tumor."""

    @property
    def columns(self) -> list[str]:
        return [self.date, *filter(None, [self.tumor])]


def list_ancestors(code: str, parents: Mapping[str, str]) -> list[str]:
    """Return the code's parent, then that one's, and so on."""
    line = [code]
    while line[-1] in parents:
        line.append(parents[line[-1]])
        if len(line) > _DEEPEST:
            raise ValueError(
                f"{code[:40]!r} is its own ancestor, or over {_DEEPEST} levels down. Mend parents"
            )
    return line[1:]

"""The `[data]` table of a study."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import (
    Field,
    StringConstraints,
    model_validator,
)

from .codes import CodeList
from .fields import Cohort, Name
from .filters import Filter
from .frozen import Frozen
from .kinds import Bounds, Cases, Column, Events
from .tasks import Codes, list_codes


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
        return {name: list_codes(codes) for name, codes in self.categorical.items()}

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

"""The `[data.filter]` table of a study."""

from typing import Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from .codes import BUILT_IN, UnreadableCode, code_key
from .frozen import Frozen
from .kinds import Column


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

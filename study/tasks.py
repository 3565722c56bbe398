"""The `[tasks.NAME]` tables of a study."""

from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from .codes import BUILT_IN, CodeList, UnreadableCode, code_key, label_key, list_labels
from .errors import suggest
from .frozen import Frozen, refuse_key
from .kinds import KEYS, Column, Family, Grid, Kind, list_ancestors

MAX_CODES = 20_000

_HOW_MANY = f"List from 2 to {MAX_CODES:,} labels, none of them blank"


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


def list_codes(codes: str | tuple[str, ...]) -> CodeList:
    return BUILT_IN[codes] if isinstance(codes, str) else list_labels(codes)


Codes = Annotated[str | tuple[str, ...], BeforeValidator(_check_codes)]
"""The name of a built-in list, or the labels themselves."""
Code = Annotated[str, BeforeValidator(lambda code: str(code) if type(code) is int else code)]
Changes = Annotated[dict[str, Code], Field(max_length=MAX_CODES), AfterValidator(_check_changes)]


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
                raise refuse_key(key, f"This is for a task whose kind is {kinds}. Remove it")
        for key in required:
            if not getattr(self, key):
                raise refuse_key(key, "This key is required. Add it")
        if self.kind == "class" and len(self.code_list.codes) < 2:
            raise refuse_key("codes", _HOW_MANY)
        if self.within and self.column:
            raise refuse_key("column", "With within, the labels are events. Remove this key")
        return self

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        for code in (*self.parents, *self.parents.values()):
            if code not in self.code_list.positions:
                raise refuse_key("parents", f"{code[:40]!r} is not among the codes. Add it")
            list_ancestors(code, self.parents)
        if self.kind == "labels":
            for code in self.code_list.codes:
                if ";" in code or "|" in code:
                    raise refuse_key("codes", f"{code[:40]!r} holds a separator. Rename it")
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
        return list_codes(self.codes or ())

    @property
    def family(self) -> Family:
        return "counts" if self.kind in ("incidence", "kaplan-meier") else self.kind

    @property
    def exits(self) -> int:
        """The ways for follow-up to end: censored or not in each interval, or after the last."""
        return 2 * len(self.intervals) - 1 if self.intervals else 1

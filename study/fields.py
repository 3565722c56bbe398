"""The values that studies, plans and policies share, with their limits."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    StringConstraints,
)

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

MAX_STEPS = 1_000_000
MAX_REGISTRIES = 200

"""The base of every model of a file or a message."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from .errors import suggest


class Frozen(BaseModel):
    """An immutable model of something from outside, which takes no key it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                context = {"key": key, "remedy": suggest(key, cls.model_fields)}
                raise PydanticCustomError("bad_key", "Unknown key. {remedy}", context)
            if type(given[key]) is bool and cls.model_fields[key].annotation is not bool:
                raise PydanticCustomError("bad_key", "This is not true or false.", {"key": key})
        return given

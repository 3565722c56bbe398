"""The base of every model of a file or a message."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from .errors import suggest


def refuse_key(key: str, message: str) -> PydanticCustomError:
    return PydanticCustomError("bad_key", "{message}", {"key": key, "message": message})


class Frozen(BaseModel):
    """An immutable model of something from outside, which takes no key it does not know."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_inf_nan="strings", defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        fields = cls.model_fields
        for key in given if isinstance(given, dict) else ():
            if key not in fields:
                raise refuse_key(key, f"Unknown key. {suggest(key, fields)}")
            if type(given[key]) is bool and fields[key].annotation is not bool:
                raise refuse_key(key, "This is not true or false.")
        return given

"""Turns pydantic's findings into one message that a user can act on."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from .errors import EpsiloError


def validate[M: BaseModel](model: type[M], given: Mapping[str, Any], *, source: object = None) -> M:
    """Return `given` as a `model`, or raise an error that names `source` and each bad key."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        prefix = f"{source}: " if source else ""
        # A list that has lost a bad value is not also too short.
        outer = {f["loc"][:-1] for f in error.errors()}
        causes = [f for f in error.errors() if f["type"] != "too_short" or f["loc"] not in outer]
        findings = (prefix + _describe(finding) for finding in causes[:10])
        raise EpsiloError("\n".join(findings)) from None


def _describe(finding: ErrorDetails) -> str:
    keys = [str(key) for key in finding["loc"] if key != "[key]"]
    if keys[:1] == ["model"]:
        del keys[1:2]  # pydantic puts the model's kind in the path
    message = finding["msg"].removeprefix("Value error, ")
    match finding["type"]:
        case "bad_key":
            keys.append(finding.get("ctx", {})["key"])
        case "missing":
            message = "This key is required. Add it"
        case "model_type" | "dict_type" | "model_attributes_type":
            message = f"This must be a table. Put its keys under a [{'.'.join(keys)}] heading"
        case "string_pattern_mismatch":
            message = (
                f"{finding['input']!r:.60} is not a name. Start with a letter or a digit, and use "
                "only those, spaces, points, hyphens and underscores"
            )
        case "tuple_type":
            message = "This must be a list. Put its values in [square brackets]"
        case "string_type":
            message = 'This must be text. Put it in "straight quotes"'
        case "union_tag_invalid":
            keys.append("kind")
            message = f"Unknown kind. The choices are {finding.get('ctx', {})['expected_tags']}"
        case kind if kind != "value_error" and isinstance(finding["input"], str | int | float):
            message += f", not {finding['input']!r:.60}"
    place = f"{'.'.join(keys)}: " if keys else ""
    return place + (message if message.endswith((".", "?")) else f"{message}.")

"""Fills the templates. Whatever is put into one is escaped."""

import json
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from ..models.quality import MEASURED, TITLES
from ..study.guarantee import format_epsilon
from ..study.provenance import name_statistic

_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))


def render(template: str, context: Mapping[str, object]) -> str:
    return _TEMPLATES.get_template(f"{template}.html.jinja").render(context)


def _count(number: int, thing: str, things: str = "") -> str:
    return f"{number:,} {thing if number == 1 else things or thing + 's'}"


def _duration(seconds: float) -> str:
    unit, size = next((u for u in _UNITS if seconds >= 1.5 * u[1]), _UNITS[-1])
    return _count(max(1, round(seconds / size)), unit)


def _relative(moment: float) -> str:
    ahead = moment - time.time()
    if abs(ahead) < 5:
        return "just now"
    return f"in {_duration(ahead)}" if ahead > 0 else f"{_duration(-ahead)} ago"


def _utc(moment: float, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return datetime.fromtimestamp(moment, UTC).strftime(pattern)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals |= {"now": time.time, "MEASURED": MEASURED, "TITLES": TITLES}
_TEMPLATES.filters |= {
    "counted": _count,
    "duration": _duration,
    "epsilon": format_epsilon,
    "number": "{:,}".format,
    "outline": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "relative": _relative,
    "sentence": lambda text: text[:1].upper() + text[1:],
    "statistic": name_statistic,
    "utc": _utc,
    "zip": zip,
}

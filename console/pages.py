"""What a side's console is made of: pages to read, and actions that forms ask for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from prometheus_client import Metric
from starlette.datastructures import FormData
from starlette.responses import Response

from ..protocol.home import Home


class View:
    """A template, and what it shows."""

    def __init__(self, template: str, /, **context: Any) -> None:
        self.template, self.context = template, context


@dataclass(frozen=True)
class Done:
    """What an action says, and the page to show it on if not the form's own."""

    notice: str
    then: str | None = None


@dataclass(frozen=True)
class Visit:
    """A request by someone who is signed in."""

    account: str
    given: Mapping[str, str]
    """The parameters of the path and of the query."""
    form: FormData

    @property
    def by(self) -> str:
        return f"{self.account} (console)"

    def field(self, name: str) -> str:
        return value.strip() if isinstance(value := self.form.get(name), str) else ""


@dataclass(frozen=True)
class Page:
    path: str
    show: Callable[[Visit], View | Response]
    tab: str = ""
    """Its title in the navigation, if it is there."""


@dataclass(frozen=True)
class Action:
    path: str
    act: Callable[[Visit], Done | Response]
    back: str
    """The form's own page."""
    most_bytes: int = 2**16


class Side(Protocol):
    """The coordinator's console, or a registry's."""

    ROLE: ClassVar[str]
    PORT: ClassVar[int]

    @property
    def home(self) -> Home: ...

    @property
    def is_working(self) -> bool: ...

    def routes(self) -> Sequence[Page | Action]: ...

    def collect(self) -> Iterable[Metric]: ...

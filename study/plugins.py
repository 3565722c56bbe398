"""Finds a researcher's mechanisms, strategies and models: installed, or given as objects."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any, Literal

from .errors import EpsiloError, suggest

Kind = Literal["mechanisms", "strategies", "models"]

_objects: dict[str, Any] = {}


def register(plugin: object, name: str | None = None) -> str:
    """Let studies in this process call `plugin` by a name, and return that name."""
    if name is None:
        stem = getattr(plugin, "__name__", type(plugin).__name__).strip("<>_").lower()
        names = (f"own-{stem}-{number}" for number in range(1, len(_objects) + 2))
        name = next(own for own in names if _objects.get(own, plugin) is plugin)
    _objects[name] = plugin
    return name


def registered() -> dict[str, Any]:
    """Return what another process must `restore`."""
    return dict(_objects)


def restore(objects: Mapping[str, Any]) -> None:
    _objects.update(objects)


def is_installed(kind: Kind, name: str) -> bool:
    """Nothing is imported to find out."""
    return name in _objects or name in entry_points(group=f"epsilo.{kind}").names


def find(kind: Kind, name: str, built_in: Mapping[str, Any], *, key: str) -> Any:
    """`key` is the study's, for messages. No plug-in can take a built-in name."""
    if name in (known := {**_objects, **built_in}):
        return known[name]
    installed = entry_points(group=f"epsilo.{kind}")
    if name not in installed.names:
        names = [*built_in, *installed.names]
        hint = suggest(name, names) if names else "Install the package that has it."
        raise EpsiloError(f"{key}: Nothing named {name!r} is built in or installed. {hint}")
    try:
        return installed[name].load()
    except Exception as error:  # another package may raise anything
        raise EpsiloError(f"{key}: {name!r} is installed, but does not load: {error}") from error

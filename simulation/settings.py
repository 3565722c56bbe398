"""What a sweep is asked to do, and where."""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypedDict

from pydantic import BeforeValidator, Field, model_validator

from ..study import plugins
from ..study.fields import Noise
from ..study.frozen import Frozen
from ..study.validation import validate
from .folder import require_free
from .scenarios import DropOuts, Fault, Registries, Share, Split
from .varying import write_value

OnProgress = Callable[[str, int, int], None]
"""Is told what is running, how many rounds are done, and how many there are in all."""

PILOT = {"epsilons": (1, 3, 8, 30, math.inf), "share": (1, 0.5, 0.25), "repeats": 2}


class Options(TypedDict, total=False):
    """The keywords of `sweep` and `simulate`. docs/simulation.md describes them."""

    epsilons: Sequence[float] | None
    noises: Sequence[Noise] | None
    repeats: int | None
    seed: int
    baselines: bool
    vary: Mapping[str, Sequence[Any]] | None
    mechanism: object
    strategy: object
    split: str | Sequence[str] | None
    registries: int | Sequence[int] | None
    share: float | Sequence[float] | None
    drop_outs: int | Sequence[int] | None
    faulty: Fault | Sequence[Fault] | None
    leave_one_out: bool
    membership: bool
    pilot: bool
    out: str | Path | None
    resume: bool
    device: str
    workers: int | None
    ray: str | None
    cpus: int
    gpus: float | None
    progress: OnProgress | None


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str | int | float) else given


type Some[T] = Annotated[
    tuple[T, ...], BeforeValidator(_as_list), Field(min_length=1, max_length=100)
]


class Grid(Frozen):
    """All that decides the results. There are runs for every combination."""

    epsilons: Some[float]
    noises: Some[Noise]
    repeats: int = Field(default=1, ge=1, le=1000)
    seed: int = Field(default=0, ge=0, lt=2**32)
    vary: dict[str, Some[Any]] = {}
    split: Some[Split]
    registries: Some[Registries] = (6,)
    share: Some[Share] = (1.0,)
    drop_outs: Some[DropOuts] = (0,)
    faulty: Some[Fault] = ("none",)
    leave_one_out: bool = False
    membership: bool = False
    baselines: bool = True

    def as_arguments(self) -> str:
        """Return the options of `epsilo simulate` that ask for this."""
        words = []
        shown = Grid.model_fields.keys() - {"vary"} | {"cpus"}
        for name, value in self.model_dump(exclude_defaults=True, include=shown).items():
            flag = {"epsilons": "epsilon", "noises": "noise"}.get(name, name.replace("_", "-"))
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += f"--{flag}", ",".join(str(v).removesuffix(".0") for v in _as_list(value))
        for key, values in self.vary.items():
            words += "--vary", f"{key}={','.join(map(write_value, values))}"
        return shlex.join(words)


class Compute(Frozen):
    device: str = "auto"
    workers: int | None = Field(default=None, ge=1, le=10_000)
    """The most runs at once. By default, as many as there are cores or GPUs for."""
    ray: str | None = Field(default=None, min_length=1)
    cpus: int = Field(default=1, ge=1, le=1024)
    """Threads of one run. They change its rounding, so the default is the same everywhere."""
    gpus: float | None = Field(default=None, ge=0, le=1)
    """Of one run on Ray."""

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if self.gpus is not None and self.ray is None:
            raise ValueError("gpus is what a run asks of Ray. Give --ray too, or use --device")
        if self.ray is not None and self.device not in ("auto", "cpu", "cuda"):
            raise ValueError("device: Ray chooses the GPU. Give auto, cpu or cuda")
        if self.gpus is not None and self.device == ("cpu" if self.gpus else "cuda"):
            raise ValueError(f"gpus is {self.gpus:g}, but device is {self.device}. Remove one")
        return self


class Settings(Grid, Compute):
    out: Path | None = None
    resume: bool = False

    @model_validator(mode="after")
    def _check_resume(self) -> Self:
        if self.resume and self.out is None:
            raise ValueError("resume: Give out, the folder of the sweep to go on with")
        return self


def read_options(options: Mapping[str, Any], **defaults: Any) -> Settings:
    """Check `Options`, in which None means the default, and that their folder may be used."""
    given = {name: v for name, v in options.items() if v is not None and name != "progress"}
    vary = dict(given.get("vary", {}))
    for key, name in ("privacy.epsilon", "epsilons"), ("privacy.noise", "noises"):
        if key in vary:
            given[name] = [*_as_list(given.get(name, ())), *_as_list(vary.pop(key))]
    for name, key in ("mechanism", "privacy.mechanism"), ("strategy", "training.strategy"):
        if name in given or key in vary:
            vary[key] = _name_plugins(given.pop(name, ())) + _name_plugins(vary.get(key, ()))
    if "model.name" in vary:
        vary["model.name"] = _name_plugins(vary["model.name"])
    defaults |= PILOT if given.pop("pilot", False) else {}
    settings = validate(Settings, defaults | given | {"vary": vary})
    if settings.out is not None:
        require_free(settings.out, resume=settings.resume)
    return settings


def _name_plugins(given: object) -> list[str | None]:
    """Take a name or an object, a list of them, or objects under the names to show."""
    if isinstance(given, Mapping):
        return [plugins.register(plugin, name) for name, plugin in given.items()]
    listed = given if isinstance(given, list | tuple) else [given]
    return [own if isinstance(own, str | None) else plugins.register(own) for own in listed]

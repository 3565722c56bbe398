"""The models that a registry holds, and which of them is in service."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..protocol.home import operator
from ..records.drafts import replacing
from ..study.errors import EpsiloError, suggest
from .home import RegistryHome
from .quality_log import open_quality_log

CURRENT = "current"
"""Names the model that is in service."""

_SHORTEST_HASH = 6


@dataclass(frozen=True)
class Shelved:
    name: str
    sha256: str
    kind: str
    folder: Path
    """Named after the proposal that delivered it, or else after its hash."""


def model_folder(home: RegistryHome, key: str) -> Path:
    return home.subfolder("models") / key


def list_models(home: RegistryHome) -> list[Shelved]:
    """Return them oldest first."""
    paths = home.subfolder("models").glob("[!.]*/model.json")
    return [_describe(path.parent) for path in sorted(paths, key=lambda p: p.stat().st_mtime_ns)]


def _describe(folder: Path) -> Shelved:
    try:
        record = json.loads((folder / "model.json").read_bytes())
        name, kind = record["study"]["name"], record["provenance"]["kind"]
        return Shelved(name, record["sha256"], kind, folder)
    except OSError, ValueError, LookupError, TypeError:
        raise EpsiloError(f"{folder}: This is no whole model. Copy it again.") from None


def find_model(home: RegistryHome, name: str) -> Shelved:
    """Return the one in service, the latest that a study delivered, or one by its hash's start."""
    models, hash = list_models(home), name.lower()
    if name == CURRENT and (hash := in_service(home) or "") == "":
        raise EpsiloError("No model is in service. Choose one with `epsilo registry promote`.")
    found = [m for m in models if len(hash) >= _SHORTEST_HASH and m.sha256.startswith(hash)]
    if not found and name != CURRENT:  # a coordinator chooses names, so a hash comes first
        found = [model for model in models if (model.name, model.kind) == (name, "federated")][-1:]
    if len({model.sha256 for model in found}) != 1:
        hint = suggest(name, [m.name for m in models]) if models else "None has been delivered."
        raise EpsiloError(f"{name!r} is no folder, and no model here has that name or hash. {hint}")
    return found[0]


def in_service(home: RegistryHome) -> str | None:
    """Return the hash of the model in service."""
    return next(reversed(_history(home)), None)


def _history(home: RegistryHome) -> list[str]:
    """Return the promotions that have not been rolled back. The signed log is their one record."""
    hashes: list[str] = []
    for entry in open_quality_log(home).verify():
        if entry.event == "promoted":
            hashes.append(str(entry.details["model"]))
        elif entry.event == "rolled back":
            hashes.pop()
    return hashes


def put_in_service(home: RegistryHome, folder: Path, *, judged: bool, by: str | None) -> None:
    """A model from outside the home is copied in."""
    model, log = _describe(folder), open_quality_log(home)
    if all(model.sha256 != other.sha256 for other in list_models(home)):
        with replacing(model_folder(home, model.sha256)) as draft:
            shutil.copytree(folder, draft, copy_function=shutil.copyfile)
    with log.database.transaction():
        if in_service(home) != model.sha256:
            about = {"study": model.name, "model": model.sha256}
            log.append("promoted", **about, judged=judged, by=operator(by))


def roll_back(home: RegistryHome, *, by: str | None = None) -> Shelved | None:
    """Take the model out of service, and return the one before it, which goes back in."""
    log = open_quality_log(home)
    with log.database.transaction():
        if not (hashes := _history(home)):
            raise EpsiloError("No model is in service, so there is nothing to roll back.")
        earlier = find_model(home, hashes[-2]) if len(hashes) > 1 else None
        log.append("rolled back", model=hashes[-1], by=operator(by))
    return earlier

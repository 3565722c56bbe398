"""The coordinator's queue of studies, as its operator sees it."""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from ..protocol.home import operator
from ..records.drafts import replacing, require_unused
from ..study.errors import EpsiloError, suggest
from .home import CoordinatorHome

OPEN = ("proposed", "queued", "running")
PUBLIC_WEIGHTS = "public.safetensors"


@dataclass(frozen=True)
class Status:
    name: str
    digest: str
    state: str
    """One of `OPEN`, or finished, failed or cancelled."""
    round: int
    rounds: int
    awaited: list[str]
    detail: str

    @property
    def stage(self) -> str:
        if self.state != "running":
            return self.state
        return f"round {self.round + 1} of {self.rounds}" if self.is_training else "evaluating"

    @property
    def is_training(self) -> bool:
        return self.state == "running" and self.round < self.rounds

    def __str__(self) -> str:
        text = self.stage
        if self.awaited and self.state in OPEN:
            text += f", waiting for {', '.join(self.awaited)}"
        return f"{text}. {self.detail}" if self.detail else text


def list_studies(home: CoordinatorHome) -> list[Status]:
    """Return every study, oldest first."""
    query = (
        "SELECT name, digest, state, round, rounds, awaited, detail FROM studies ORDER BY number"
    )
    rows = [dict(row) for row in home.database.run(query)]
    return [Status(**row | {"awaited": json.loads(row["awaited"])}) for row in rows]


def find_named(home: CoordinatorHome, name: str) -> Status:
    """Return the latest study of this name."""
    latest = {status.name: status for status in list_studies(home)}
    if name not in latest:
        hint = suggest(name, latest) if latest else "None has been submitted."
        raise EpsiloError(f"No study is named {name!r}. {hint}")
    return latest[name]


def study_folder(home: CoordinatorHome, digest: str) -> Path:
    return home.subfolder("studies") / digest


def model_folder(home: CoordinatorHome, status: Status) -> Path:
    if status.state != "finished":
        raise EpsiloError(f"{status.name}: {status}")
    return study_folder(home, status.digest) / "model"


def remark(home: CoordinatorHome, digest: str, detail: str) -> None:
    """Give a study's status its latest mishap."""
    home.database.run("UPDATE studies SET detail = ? WHERE digest = ?", detail, digest)


def close(
    home: CoordinatorHome, digest: str, state: str, detail: str = "", **logged: JsonValue
) -> bool:
    """Give a study its final state, if it is still open."""
    with home.database.transaction():
        changed = home.database.run(
            f"UPDATE studies SET state = ?, detail = trim(detail || ' ' || ?) "
            f"WHERE digest = ? AND state IN {OPEN} RETURNING name",
            *(state, detail, digest),
        )
        for row in changed:
            home.log.append(state, study=row[0], proposal=digest, detail=detail, **logged)
    return bool(changed)


def cancel(home: CoordinatorHome, study: Status | str, *, by: str | None = None) -> None:
    """Stop a study, or the latest of this name. What registries have been charged stays charged."""
    status = find_named(home, study) if isinstance(study, str) else study
    if not close(home, status.digest, "cancelled", by=operator(by)):
        raise EpsiloError(f"{status.name} is already over: it is {status.state}.")


def wait(
    home: CoordinatorHome,
    name: str,
    out: str | Path | None = None,
    *,
    timeout: float | None = None,
    progress: Callable[[Status], None] = lambda status: None,
) -> Path:
    """Wait for a study to finish. Return its model's folder, which is a copy if `out` is given."""
    if out is not None:
        require_unused(out := Path(out))
    start = time.monotonic()
    while (status := find_named(home, name)).state in OPEN:
        progress(status)
        if timeout is not None and time.monotonic() - start > timeout:
            raise EpsiloError(f"{name} is not finished after {timeout:g} seconds: {status}")
        time.sleep(0.1)
    model = model_folder(home, status)
    if out is None:
        return model
    with replacing(out) as draft:
        shutil.copytree(model, draft)
    return out

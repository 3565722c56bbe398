"""Whether a folder can be trusted with a ledger: it must last, and its locks must hold."""

import os
import re
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..records.drafts import scratch_folder
from ..study.errors import EpsiloError

IN_CONTAINER = "EPSILO_CONTAINER"
"""The images set this variable. Elsewhere a home may be a trial's, and meant to vanish."""

_SEIZE = "PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE"
_MOUNTS = Path("/proc/self/mountinfo")
_LOCKS_ON_ONE_HOST = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "nobrl"}
_RIVAL = f"import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).executescript({_SEIZE!r})"


@dataclass(frozen=True)
class Mount:
    point: Path
    origin: str = ""
    """The folder of the file system that is shown at `point`."""
    kind: str = ""
    options: frozenset[str] = frozenset()


def find_mount(path: Path) -> Mount:
    """Return what `path` lies on, whether or not it exists yet. Only Linux tells."""
    path = path.resolve()
    found = Mount(Path(path.anchor))
    with suppress(OSError):
        for line in os.fsdecode(_MOUNTS.read_bytes()).split("\n")[:-1]:
            own, shared = (half.split(" ") for half in line.split(" - ", 1))
            point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), own[4]))
            if path.is_relative_to(point) and point.is_relative_to(found.point):
                found = Mount(point, own[3], shared[0], frozenset(shared[-1].split(",")))
    return found


def why_transient(path: Path) -> str | None:
    """Say what `path` lies on, if that will not outlast a restart or its container."""
    mount = find_mount(path)
    if mount.kind in ("tmpfs", "ramfs", "devtmpfs"):
        return f"memory ({mount.kind})"
    if IN_CONTAINER in os.environ and mount.point == Path("/"):
        return "the container's own file system"
    if re.search(r"/[0-9a-f]{64}/_data(/|$)", mount.origin):
        return "an anonymous volume"
    if "/kubernetes.io~empty-dir/" in mount.origin:
        return "an emptyDir volume"
    return None


def require_lasting(path: Path) -> None:
    if IN_CONTAINER in os.environ and (place := why_transient(path)):
        raise EpsiloError(
            f"{path}: This is in {place}, and would vanish with the container. Mount a named "
            "volume or a folder of the host there, as with `--volume epsilo:/state`."
        )


@contextmanager
def holding(
    path: Path, *, patience: float, refusal: Callable[[Exception], EpsiloError]
) -> Iterator[None]:
    """Lock a file within `patience` seconds. SQLite's lock is portable, and dies with us."""
    with ExitStack() as held:
        try:
            path.touch(0o600)
            lock = held.enter_context(closing(sqlite3.connect(path, timeout=patience)))
            lock.executescript(_SEIZE)
        except (OSError, sqlite3.Error) as error:
            raise refusal(error) from None
        yield


def is_there(path: Path) -> bool:
    """`Path.exists` would take a file for absent if its storage fails or forbids. This raises."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def require_locks(folder: Path) -> None:
    """Take a lock as the ledger does, and see that another process cannot."""

    def refuse(cause: object) -> EpsiloError:
        return EpsiloError(
            f"{folder}: This storage cannot lock files ({cause}), so two processes could spend "
            "the same budget. Choose a local disk, or mount it with locking turned on."
        )

    if local := find_mount(folder).options & _LOCKS_ON_ONE_HOST:
        raise refuse(f"it is mounted with {min(local)}")
    with scratch_folder(folder) as scratch, holding(scratch / "probe", patience=0, refusal=refuse):
        command = [sys.executable, "-I", "-c", _RIVAL, scratch / "probe"]
        rival = subprocess.run(command, capture_output=True)
    if rival.returncode == 0:
        raise refuse("a second process got the same lock")

"""Makes files and folders so that nothing is lost or half written."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ..study.errors import EpsiloError

_SCRATCH = ".epsilo-"


def require_unused(path: Path, remedy: str = "Move it") -> None:
    """Refuse a path that holds anything."""
    with _explained(path):
        if any(path.iterdir()) if path.is_dir() else path.exists():
            raise EpsiloError(f"{path}: This already exists. {remedy}, or choose another name.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder, which becomes `path` once it is whole."""
    path = path.absolute()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")) if draft.is_dir() else [draft]:
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
            if draft.is_dir() and path.is_dir():
                path.rmdir()  # Windows renames onto no folder, and this fails if it holds anything
            draft.replace(path)
            _sync_names(path.parent)
        finally:
            if draft.is_dir():
                shutil.rmtree(draft)
            draft.unlink(missing_ok=True)


def _sync_names(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and journals its names
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder in which to gather files. Whatever is left of it is deleted."""
    with _explained(parent):
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=_SCRATCH, dir=parent) as folder:
            yield Path(folder)


def clear_scratch(parent: Path) -> None:
    """Delete the scratch folders of work that was killed."""
    for folder in list(parent.glob(f"{_SCRATCH}*/")):
        shutil.rmtree(folder)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EpsiloError(
            f"{path}: Cannot write here: {error.strerror or error}. Check the path and the disk."
        ) from None

"""Looks for whatever would keep a registry out of a study, and says how to put it right."""

import os
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ..protocol import storage
from ..study.errors import EpsiloError
from . import witness
from .enrolment import CREDENTIALS, DIRECT, Route
from .findings import Finding
from .home import RegistryHome
from .import_files import count_rows
from .link_checks import check_link
from .store import list_imports

_ROOM = 5 * 10**9  # bytes, for a large model's weights, its latest share and its cache


def examine(
    folder: str | Path,
    *,
    invitation: str | Path | None = None,
    route: Route = DIRECT,
    device: str = "auto",
) -> list[Finding]:
    """Check a registry's host. Before it has joined, the link is tried with its `invitation`."""
    folder = Path(folder)
    made = RegistryHome.exists(folder)
    joined = (folder / CREDENTIALS).exists()
    findings = check_link(
        Path(invitation) if invitation and not joined else folder / CREDENTIALS, route
    )
    findings += (
        _attempt("gpu", lambda: _check_gpu(device)),
        _attempt("disk", lambda: _check_disk(folder)),
    )
    for name, check in ("ledger", _check_ledger), ("backup", _check_backup), ("data", _check_data):
        if not made:
            findings.append(Finding(name, "skipped", "This registry has not joined yet."))
        else:
            findings.append(_attempt(name, lambda check=check: check(RegistryHome(folder))))
    return findings


def _attempt(name: str, check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except EpsiloError as error:
        return Finding(name, "failed", str(error))


def _check_gpu(names: str) -> Finding:
    import torch

    from ..models.weights import choose_device

    devices = [choose_device(name.strip()) for name in names.split(",")]
    if cards := [device for device in devices if device.type == "cuda"]:
        try:
            for card in cards:
                torch.ones(2, device=card).sum().item()
        except RuntimeError as error:
            remedy = "Free its memory, update the driver, or give --device cpu."
            return Finding("gpu", "failed", f"The GPU does not compute ({error!s:.200}). {remedy}")
        return Finding("gpu", "ok", f"{', '.join(map(torch.cuda.get_device_name, cards))}.")
    if names == "auto" and torch.version.cuda is None and shutil.which("nvidia-smi"):
        remedy = "Install PyTorch for CUDA, or use the CUDA image."
        return Finding("gpu", "warning", f"This PyTorch cannot use the host's GPU. {remedy}")
    if names == "auto" and torch.version.cuda is not None:
        remedy = (
            f"If there is one, check that its driver supports CUDA {torch.version.cuda}, and give "
            "a container --gpus all. Otherwise give --device cpu."
        )
        return Finding("gpu", "warning", f"PyTorch finds no GPU. {remedy}")
    return Finding("gpu", "ok", "None is used. The linear coder needs none.")


def _check_disk(folder: Path) -> Finding:
    storage.require_lasting(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    storage.require_locks(nearest)
    free = shutil.disk_usage(nearest).free
    text = f"It locks files, and has {free / 1e9:,.1f} GB free."
    if place := storage.why_transient(folder):
        return Finding("disk", "warning", f"{folder} is in {place}. Choose storage that lasts.")
    if free < _ROOM:
        return Finding("disk", "warning", f"{text} Make room: a full disk holds up every member.")
    return Finding("disk", "ok", text)


def _check_ledger(home: RegistryHome) -> Finding:
    if (damage := home.database.run("PRAGMA quick_check(1)")[0][0]) != "ok":
        raise EpsiloError(f"{home.database.path}: {damage}. Restore the home from a backup.")
    entries = len(home.log.verify())
    if path := witness.check(home):
        storage.require_locks(path.parent)
    return Finding("ledger", "ok", f"It is whole, and so are the {entries:,} entries of its log.")


def _check_backup(home: RegistryHome) -> Finding:
    path, made = witness.location(home), home.get("backed up")
    if path is None:
        text = "No witness records what is spent after a backup. Run `epsilo registry witness`."
    elif os.access(path, os.F_OK) and path.stat().st_dev == home.folder.stat().st_dev:
        text = f"The witness {path} would be lost with the home's disk. Move it to another."
    elif made is None:
        text = "None has been made. Run `epsilo registry backup`."
    else:
        return Finding("backup", "ok", f"The last is of {made[:10]}, and the witness is {path}.")
    return Finding("backup", "warning", text)


def _check_data(home: RegistryHome) -> Finding:
    rows = Counter[str]()
    for own in list_imports(home):
        rows[own.dataset] += count_rows(home, own.number)
    if not any(rows.values()):
        return Finding("data", "warning", "There are no records. Run `epsilo registry add`.")
    listed = "; ".join(f"{dataset}, {count:,} rows" for dataset, count in rows.items())
    return Finding("data", "ok", f"{listed}. Cohorts: {', '.join(home.cohorts())}.")

"""Spreads runs over a Ray cluster. Each is a task, and the records are put there once."""

import logging
import os
import secrets
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from ..study.errors import EpsiloError
from .settings import Compute
from .trial import Keep, Product, Run, perform

_RETRIES = 3  # of a run whose worker dies
_PATIENCE = 10  # seconds

_logger = logging.getLogger(__name__)
_shared: dict[str, Sequence[Run]] = {}  # in a worker, which so keeps its features between runs


@contextmanager
def connect(address: str) -> Iterator[ModuleType]:
    """Yield Ray, with its telemetry off. A connection that the caller made is used, and kept."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":  # by default it listens on every interface, and asks for no token
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    try:
        ray = import_module("ray")
    except ImportError:
        raise EpsiloError("--ray: Ray is not installed. Install Epsilo's ray extra.") from None
    if ray.is_initialized():
        yield ray
        return
    try:
        if address not in ("auto", "local"):  # Ray itself would try for many minutes
            place = urlsplit(address if "://" in address else f"//{address}")
            if place.port is None:
                raise ValueError("It has no port")
            socket.create_connection((place.hostname, place.port), _PATIENCE).close()
        local = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, logging_level=logging.ERROR, **local)
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).split("\n")[0].rstrip(".")
        raise EpsiloError(
            f"--ray: Cannot join {address!r}: {cause}. Give the HOST:PORT that `ray start --head` "
            "printed, auto on a node of the cluster, or local to start one here."
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()


def work_on_ray(
    ray: ModuleType, runs: Sequence[Run], compute: Compute, keep: Keep, saves: bool
) -> None:
    gpus = _choose_gpus(ray, compute)
    # By default Ray ends a worker after each task that had a GPU.
    task = ray.remote(num_cpus=compute.cpus, num_gpus=gpus, max_retries=_RETRIES, max_calls=0)(
        _perform
    )
    shared = [ray.put(runs)]  # in a list, or Ray would unpack them again for each task
    options = {"device": "auto" if gpus else "cpu", "cpus": compute.cpus, "saves": saves}
    waiting, begun, lost = deque(range(len(runs))), dict[Any, Run](), []
    try:
        while waiting or begun:
            while waiting and len(begun) < (compute.workers or len(runs)):
                number = waiting.popleft()
                begun[task.remote(shared, number, version("epsilo"), options)] = runs[number]
            (ended,), _ = ray.wait(list(begun))
            run = begun.pop(ended)
            try:
                keep(run, ray.get(ended))
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, EpsiloError):
                    raise error.cause from None
                raise
            except ray.exceptions.RayError as error:
                lost.append(f"{run.title} ({type(error).__name__})")
    finally:
        for unfinished in begun:
            ray.cancel(unfinished, force=True)
    if lost:
        raise EpsiloError(
            f"--ray: The workers of {len(lost):,} runs kept dying, as that of {lost[0]} did. The "
            "other runs are done. See to the nodes' memory and Ray's logs, then add --resume."
        )


def _choose_gpus(ray: ModuleType, compute: Compute) -> float:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    present = compute.device == "auto" and any(node.get("GPU") for node in nodes)
    gpus = float(present or compute.device == "cuda") if compute.gpus is None else compute.gpus
    if not any(n.get("CPU", 0) >= compute.cpus and n.get("GPU", 0) >= gpus for n in nodes):
        _logger.warning(
            f"No node has {compute.cpus} CPUs and {gpus:g} GPUs, so the runs wait for one to join. "
            "If none will, stop this and lower --cpus or --gpus."
        )
    return gpus


def _perform(shared: list[Any], number: int, expected: str, options: dict[str, Any]) -> Product:
    if (found := version("epsilo")) != expected:
        raise EpsiloError(f"--ray: A node has Epsilo {found}. Install {expected} on every node.")
    if (key := shared[0].hex()) not in _shared:
        _shared.clear()
        _shared[key] = import_module("ray").get(shared[0])
    return perform(_shared[key][number], **options)

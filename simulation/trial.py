"""Trains and scores one run, in whichever process is given it."""

import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ..client.holdings import Holdings
from ..models.design import seeded
from ..models.weights import choose_device
from ..privacy.accounting import plan_epsilon, state_guarantee
from ..study import plugins
from ..study.errors import EpsiloError
from .dealing import Dealt
from .experiment import Experiment
from .faults import Faults, reverse
from .membership import infer_membership
from .outline import Entry, Figures, Finished
from .scenarios import Fault
from .virtual import Trained, engage, federate


@dataclass(frozen=True, kw_only=True)
class Run:
    entry: Entry
    experiment: Experiment
    members: Dealt
    """The training records of those who take part."""
    testing: Dealt
    seed: int
    fault: Fault = "none"
    faults: Faults = field(default_factory=lambda: Faults(None, {}))
    membership: bool = False
    objects: dict[str, Any] = field(default_factory=dict)
    """The plug-ins that it names, unless they are installed."""

    @property
    def title(self) -> str:
        return f"{self.entry.registry} alone" if self.entry.registry else self.entry.name


@dataclass(frozen=True)
class Product:
    finished: Finished
    model: dict[str, bytes]
    """Its files. They travel back, so workers need no disk in common."""


Keep = Callable[[Run, Product], None]


def perform(
    run: Run, *, device: str, cpus: int, saves: bool, on_round: Callable[[], None] = lambda: None
) -> Product:
    """The result depends on the run, the threads and the kind of processor, and on nothing else."""
    experiment, plan, chosen = run.experiment, run.experiment.plan, choose_device(device)
    plugins.restore(run.objects)
    saves &= run.entry.baseline is None
    with _threads(cpus), seeded(run.seed), TemporaryDirectory() as scratch:
        start = time.perf_counter()
        registries = {name: _hold(run, name, chosen) for name in run.members}
        acting = {
            name: reverse(own) if (name, run.fault) == (run.faults.faulty, "reversed") else own
            for name, own in registries.items()
        }
        trained = _train(run, acting, on_round)
        seconds = round(time.perf_counter() - start, 3)
        folder = Path(scratch, "model") if saves else None
        adapting = {} if run.entry.baseline else registries
        scores = experiment.conclude(trained, adapting, run.testing, chosen, folder)
        figures: Figures = {
            "bytes_sent": trained.bytes_sent,
            "bytes_received": trained.bytes_received,
            "rounds_lost": trained.rounds_lost,
        }
        if run.membership:
            figures |= infer_membership(
                partial(experiment.losses, trained), registries.values(), plan.held_back
            )
        files = {file.name: file.read_bytes() for file in folder.iterdir()} if folder else {}
    finished = Finished(
        model=run.entry.name if saves else None,
        guarantee=state_guarantee(plan) if plan_epsilon(plan) < math.inf else None,
        seconds=seconds,
        figures=figures,
        scores=tuple(scores),
        device=str(chosen),
        worker=f"process {os.getpid()} on {platform.node()}",
    )
    return Product(finished, files)


def _train(run: Run, registries: dict[str, Holdings], on_round: Callable[[], None]) -> Trained:
    own, departures = run.experiment, run.faults.departures
    engagements = engage(registries, own.plan, own.study, run.seed, may_leave=len(departures))
    design = partial(own.design, seed=run.seed)
    try:
        return federate(
            engagements,
            own.training,
            design,
            seed=run.seed,
            on_round=on_round,
            departures=departures,
        )
    except EpsiloError as error:
        raise EpsiloError(f"The run {run.title} failed: {error}") from error


def _hold(run: Run, name: str, device: torch.device) -> Holdings:
    records = labelled_as = run.members[name]
    if (name, run.fault) == (run.faults.faulty, "labels"):
        labelled_as = np.random.default_rng(run.seed).permutation(records)
    return run.experiment.hold(records, labelled_as, device)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(before)

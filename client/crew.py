"""Spreads a registry's gradients over several devices, with a process for each further one.

The parts are added up before the gate, which so adds its noise once. They travel by loopback.
"""

import multiprocessing
import tempfile
import weakref
import zlib
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from ..models.weights import count_weights, load_weights, read_weights
from ..privacy.clipping import FIXED, ClippedSum, Rule
from ..privacy.noise import Vector
from ..privacy.plan import Statistic
from ..privacy.randomness import Keys
from ..records.patients import Indices, Patients
from ..study.errors import EpsiloError
from ..study.schema import Study
from .holdings import Gradients, Reports


class Crew:
    """`Holdings` that add up as `reports` does."""

    def __init__(self, reports: Reports, others: list[torch.device]) -> None:
        self.grouping, self._reports, self._others = reports.grouping, reports, others
        # Devices may round differently, so a patient's must not depend on who else is there.
        hashes = [zlib.crc32(name.encode()) for name in self.grouping.identifiers]
        self._ranks = np.array(hashes, dtype=np.int64) % (1 + len(others))
        self._workers: _Workers | None = None

    def count(self, statistic: Statistic) -> ClippedSum:
        return self._reports.count(statistic)

    def gradients(self, blueprint: str, keys: Keys) -> Gradients:
        return _Spread(self, blueprint, self._reports.gradients(blueprint, keys))

    def appraise(self, statistic: Statistic, blueprint: str, keys: Keys) -> ClippedSum:
        return self._reports.appraise(statistic, blueprint, keys)

    def add_up(
        self, blueprint: str, own: Gradients, patients: Indices, bound: float, rule: Rule
    ) -> Vector:
        # If anything fails, these workers are dropped, and the next try starts others.
        workers, self._workers = self._workers or _Workers(self._reports, self._others), None
        ranks = self._ranks[patients]
        try:
            for rank, pipe in enumerate(workers.pipes, start=1):
                pipe.send((blueprint, patients[ranks == rank], bound, rule))
            workers.group.broadcast(torch.from_numpy(read_weights(own.model)), 0).wait()
            total = own(patients[ranks == 0], bound=bound, rule=rule)
            workers.await_all()
            workers.group.reduce(torch.from_numpy(total), 0).wait()
        except BaseException:
            workers.stop()
            raise
        self._workers = workers
        return total


@dataclass(frozen=True)
class _Spread:
    crew: Crew
    blueprint: str
    own: Gradients

    @property
    def model(self) -> nn.Module:
        return self.own.model

    def __call__(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        return self.crew.add_up(self.blueprint, self.own, patients, bound, rule)


class _Workers:
    def __init__(self, reports: Reports, devices: list[torch.device]) -> None:
        context, size = multiprocessing.get_context("spawn"), 1 + len(devices)
        self._folder = tempfile.TemporaryDirectory()
        self.pipes: list[Any] = []
        processes = []
        for rank, device in enumerate(devices, start=1):
            near, far = context.Pipe()
            study = reports.study.model_dump_json(), reports.study.attachments.weights
            held = *study, reports.patients, device, reports.corpus.folder
            arguments = far, self._folder.name, rank, size, *held
            processes.append(context.Process(target=_work, args=arguments, daemon=True))
            processes[-1].start()
            far.close()
            self.pipes.append(near)
        self.stop = weakref.finalize(self, lambda: [process.kill() for process in processes])
        self.await_all()
        self.group = _join(self._folder.name, 0, size)

    def await_all(self) -> None:
        try:
            for pipe in self.pipes:
                pipe.recv()
        except EOFError:
            raise EpsiloError("The process of one of the devices has stopped.") from None


def _work(
    pipe: Connection,
    meeting: str,
    rank: int,
    size: int,
    study: str,
    frozen: bytes | None,
    patients: Patients,
    device: torch.device,
    cache: Path | None,
) -> None:
    reports = Reports(
        Study.model_validate_json(study).with_weights(frozen), patients, device, cache
    )
    pipe.send("ready")
    group = _join(meeting, rank, size)
    while True:
        try:
            blueprint, sample, bound, rule = pipe.recv()
        except EOFError:  # the registry has gone
            return
        source = reports.gradients(blueprint)
        group.broadcast(weights := torch.empty(count_weights(source.model)), 0).wait()
        load_weights(source.model, weights.numpy())
        total = torch.from_numpy(source(sample, bound=bound, rule=rule))
        pipe.send("done")
        group.reduce(total, 0).wait()


def _join(meeting: str, rank: int, size: int) -> Any:
    untyped: Any = distributed
    gloo = untyped.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]  # by default, a public address
    return gloo(untyped.FileStore(str(Path(meeting) / "store"), size), rank, size, options)

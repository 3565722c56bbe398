"""Spreads runs over this machine's cores or GPUs.

This process works through the runs itself. It starts others only once the sweep has proved long
enough to repay their start, and gives them runs only once they are ready.
"""

import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from functools import partial

import cloudpickle
import torch
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor, process_executor

from .settings import Compute
from .trial import Keep, Product, Run, perform

WORTHWHILE = 15.0
"""Seconds of work left, from which other processes are started."""

_logger = logging.getLogger(__name__)
_runs: Sequence[Run] = ()  # in a worker


def work_here(
    runs: Sequence[Run], compute: Compute, keep: Keep, on_round: Callable[[Run], None], saves: bool
) -> None:
    """`keep` may be called from several threads."""
    first, *devices = _list_devices(compute)[: max(1, len(runs))]
    team = _Team(runs, keep, partial(_perform, cpus=compute.cpus, saves=saves))
    rounds, done, start = sum(run.experiment.training.rounds for run in runs), 0, time.monotonic()

    def tick(run: Run) -> None:
        nonlocal done, devices
        done, spent = done + 1, time.monotonic() - start
        on_round(run)
        # The first rounds are slow, since they read the records.
        if devices and spent > WORTHWHILE / 5 and spent * (rounds - done) / done > WORTHWHILE:
            team.start(devices[: len(team.waiting)])
            devices = []

    try:
        while (number := team.take()) is not None:
            run, told = runs[number], partial(tick, runs[number])
            keep(run, perform(run, device=first, cpus=compute.cpus, saves=saves, on_round=told))
    finally:
        team.stop()


def _list_devices(compute: Compute) -> list[str]:
    """Return one for each run that may go on at once."""
    gpus = 0 if compute.device == "cpu" else torch.cuda.device_count()
    if not gpus:
        return ["cpu"] * (compute.workers or max(1, cpu_count() // compute.cpus))
    names = [f"cuda:{i}" for i in range(gpus)] if compute.device == "auto" else [compute.device]
    return [names[i % len(names)] for i in range(compute.workers or len(names))]


class _Team:
    """The other processes, each fed by a thread, so that the death of one disturbs no other."""

    def __init__(
        self, runs: Sequence[Run], keep: Keep, work: Callable[[int, str], Product]
    ) -> None:
        self.waiting = deque(range(len(runs)))
        self._runs, self._keep, self._work = runs, keep, work
        self._changed, self._busy, self._stopped = threading.Condition(), 0, False
        self._error: BaseException | None = None
        self._members: list[tuple[ProcessPoolExecutor, threading.Thread]] = []

    def take(self) -> int | None:
        """Return a run for this process. With none left, wait, since one may come back."""
        with self._changed:
            while self._busy and not (self.waiting or self._error):
                self._changed.wait(0.2)  # so that Windows can interrupt it
            if self._error:
                raise self._error
            return self.waiting.popleft() if self.waiting else None

    def start(self, devices: list[str]) -> None:
        try:
            packed = cloudpickle.dumps(self._runs)
        except Exception as error:  # a data set may hold anything
            _logger.warning(f"The runs take turns, since no other process can have them: {error}")
            return
        for device in devices:
            process = ProcessPoolExecutor(1, initializer=_start, initargs=[os.getpid()])
            thread = threading.Thread(target=self._feed, args=(process, device, packed))
            self._members.append((process, thread))
            thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
        for process, _ in self._members:
            process.shutdown(kill_workers=True)
        for _, thread in self._members:
            thread.join()

    def _feed(self, process: ProcessPoolExecutor, device: str, packed: bytes) -> None:
        try:
            # As a task, since a process that died while it was given its arguments would hang us.
            process.submit(_receive, packed).result()
            while self._hand_out(process, device):
                pass
        except Exception as error:
            if not self._stopped:
                cause = str(error).split("\n")[0]
                _logger.warning(f"A worker is lost, and the others take over its work. {cause}")

    def _hand_out(self, process: ProcessPoolExecutor, device: str) -> bool:
        with self._changed:
            if self._stopped or self._error or not self.waiting:
                return False
            number = self.waiting.popleft()
            self._busy += 1
        try:
            self._keep(self._runs[number], process.submit(self._work, number, device).result())
        except BrokenExecutor:
            self.waiting.appendleft(number)
            raise
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._busy -= 1
                self._changed.notify()
        return True


def _start(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process ends the others
    # Loky would replace a worker that grows by 300 MB, with one that lacks the runs.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    if os.name == "posix":  # elsewhere an orphan keeps its parent's number
        threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _receive(packed: bytes) -> None:
    global _runs
    _runs = pickle.loads(packed)


def _end_with(parent: int) -> None:
    """A parent that is killed cannot end its workers, and they hold the records."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _perform(number: int, device: str, *, cpus: int, saves: bool) -> Product:
    return perform(_runs[number], device=device, cpus=cpus, saves=saves)

"""Conducts a sweep: hands out the runs that are not done yet, and keeps each as it ends."""

import logging
import platform
import threading
import time
from contextlib import nullcontext
from importlib.metadata import version

from ..models.weights import choose_device
from .cluster import connect, work_on_ray
from .experiment import Configure
from .folder import claim, store
from .outline import Outline, Recipe
from .results import Results
from .schedule import schedule_runs
from .settings import OnProgress, Settings
from .trial import Product, Run
from .workers import work_here

_LIBRARIES = "epsilo", "torch", "numpy", "scipy", "flwr", "opacus", "dp-accounting"
_TABLES_EVERY = 10.0  # seconds

_logger = logging.getLogger(__name__)


def list_versions() -> dict[str, str]:
    system = f"{platform.system()} {platform.machine()}"
    versions = {name: version(name) for name in _LIBRARIES}
    return versions | {"python": platform.python_version(), "system": system}


def run_all(
    configure: Configure,
    settings: Settings,
    recipe: Recipe,
    *,
    name: str,
    scored_on: str,
    progress: OnProgress | None,
) -> Results:
    if settings.ray is None:
        choose_device(settings.device)
    schedule, out = schedule_runs(configure, settings), settings.out
    study = schedule.runs[0].experiment.study
    outline = Outline(
        name=name,
        scored_on=scored_on,
        abstention=study and study.abstention,
        recipe=recipe,
        variants=tuple(schedule.variants),
        entries=tuple(run.entry for run in schedule.runs),
        refused=schedule.refused,
    )
    with nullcontext() if settings.ray is None else connect(settings.ray) as ray:
        results = Results(*claim(out, outline)) if out else Results(outline, {})
        runs = [run for run in schedule.runs if run.entry.fingerprint not in results.finished]
        keeper = _Keeper(results, runs, settings, progress or (lambda what, done, total: None))
        try:
            if ray is None:
                work_here(runs, settings, keeper.keep, keeper.count_round, saves=bool(out))
            elif runs:
                keeper.show("Waiting for the cluster")
                work_on_ray(ray, runs, settings, keeper.keep, saves=bool(out))
        except KeyboardInterrupt:
            if out:
                _logger.warning(f"Stopped. {out} keeps the runs that ended; add --resume to go on.")
            raise
        finally:
            if out and len(results.runs):
                results.write(out)
    return results


class _Keeper:
    def __init__(
        self, results: Results, runs: list[Run], settings: Settings, progress: OnProgress
    ) -> None:
        self._results, self._settings, self._progress = results, settings, progress
        self._total = sum(run.experiment.training.rounds for run in runs)
        self._rounds, self._caller = dict.fromkeys(map(id, runs), 0), threading.current_thread()
        self._lock, self._tabulated = threading.Lock(), -_TABLES_EVERY

    def count_round(self, run: Run) -> None:
        self._rounds[id(run)] += 1
        self.show(run.title)

    def show(self, what: str) -> None:
        """The caller's function is called only from the caller's thread."""
        if threading.current_thread() is self._caller:
            self._progress(what, sum(self._rounds.values()), self._total)

    def keep(self, run: Run, product: Product) -> None:
        with self._lock:
            if out := self._settings.out:
                store(out, run.entry, product.finished, product.model)
            self._results.finished[run.entry.fingerprint] = product.finished
            self._rounds[id(run)] = run.experiment.training.rounds
            if out and time.monotonic() > self._tabulated + _TABLES_EVERY:
                self._results.write_tables(out)
                self._tabulated = time.monotonic()
        self.show(run.title)

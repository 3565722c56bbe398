"""Trains once for each epsilon, noise mode and repeat, and then the baselines."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol

from pydantic import Field

from ..client.holdings import Holdings
from ..models.blueprint import Noised
from ..models.design import Design, seeded
from ..privacy.accounting import plan_epsilon
from ..privacy.plan import Plan
from ..records.writing import require_unused
from ..study.frozen import Frozen
from ..study.schema import Noise, Privacy, Study, Training
from ..study.validation import validate
from .results import Results, Row
from .virtual import Trained, engage, federate

Timed = tuple[Trained, float]
OnProgress = Callable[[str, int, int], None]
"""Is told what is running, how many rounds are done, and how many there are in all."""


class Experiment(Protocol):
    """Records spread over registries, a model to train on them, and a way to score it."""

    name: str
    study: Study | None
    training: Training
    registries: Mapping[str, Holdings]
    scored_on: str

    def pool(self) -> Holdings: ...

    def plan(self, privacy: Privacy) -> Plan: ...

    def design(self, counts: Mapping[str, Noised], *, seed: int) -> Design: ...

    def conclude(
        self, trained: Trained, plan: Plan, folder: Path | None, *, adapt: bool
    ) -> list[Row]:
        """Save the model in `folder`, if one is given, and score it.

        Return a row for each task: with `registry` None for all patients, then for each's own.
        """
        ...


class Settings(Frozen):
    epsilons: tuple[float, ...] = Field(min_length=1, max_length=100)
    noises: tuple[Noise, ...] = Field(min_length=1)
    repeats: int = Field(ge=1, le=1000)
    seed: int = Field(ge=0, lt=2**32)
    baselines: bool


def plan_runs(
    settings: Settings, privacy: Privacy, plan: Callable[[Privacy], Plan]
) -> dict[tuple[float, Noise], Plan]:
    """Calibrate every run before the first begins, so that a mistake costs no waiting."""
    return {
        (epsilon, noise): plan(
            validate(Privacy, privacy.model_dump() | {"epsilon": epsilon, "noise": noise})
        )
        for noise in settings.noises
        for epsilon in sorted(settings.epsilons)
    }


def run_all(
    experiment: Experiment,
    settings: Settings,
    privacy: Privacy,
    *,
    out: Path | None,
    progress: OnProgress | None,
) -> Results:
    """With `out`, each run's model and rows are saved as soon as it ends."""
    plans = plan_runs(settings, privacy, experiment.plan)
    if out is not None:
        require_unused(out)
    references: list[tuple[str, str | None]] = []
    if settings.baselines:
        references = [("pooled", None), *(("alone", name) for name in experiment.registries)]
    total = (len(plans) * settings.repeats + len(references)) * experiment.training.rounds
    done = itertools.count(1)

    def train(title: str, registries: Mapping[str, Holdings], plan: Plan, seed: int) -> Timed:
        start = time.perf_counter()
        with seeded(seed):
            trained = federate(
                engage(registries, plan, experiment.study, seed),
                experiment.training,
                partial(experiment.design, seed=seed),
                seed=seed,
                on_round=lambda: progress(title, next(done), total) if progress else None,
            )
        return trained, round(time.perf_counter() - start, 3)

    sizes = {name: len(holdings.grouping) for name, holdings in experiment.registries.items()}
    abstention = experiment.study and experiment.study.abstention
    results = Results(experiment.name, experiment.scored_on, sizes, plans, abstention)
    if out is not None:
        results.write_tables(out)  # claims the folder, and shows that it can be written to
    try:
        for repeat, ((epsilon, noise), plan) in itertools.product(
            range(1, settings.repeats + 1), plans.items()
        ):
            title = f"epsilon-{epsilon:.12g}-{noise}-{repeat}"
            seed = settings.seed * 1000 + repeat
            trained, seconds = train(title, experiment.registries, plan, seed)
            scores = experiment.conclude(trained, plan, out and out / "models" / title, adapt=True)
            run = {"epsilon": epsilon, "noise": noise, "repeat": repeat}
            cost = {"epsilon_spent": plan_epsilon(plan), "seconds": seconds}
            results.add_run(run, cost, scores)
            if out is not None:
                results.write_tables(out)
        for baseline, name in references:
            holdings = experiment.pool() if name is None else experiment.registries[name]
            plan = experiment.plan(Privacy(epsilon=math.inf, noise="local"))
            title = f"{name} alone" if name else "pooled"
            trained, seconds = train(title, {"one": holdings}, plan, settings.seed * 1000 + 1)
            scores = experiment.conclude(trained, plan, None, adapt=False)
            results.add_baseline(baseline, name, seconds, scores)
    finally:
        if out is not None and results.run_rows:
            results.write(out)
    return results

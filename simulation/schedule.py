"""Turns a sweep's settings into its runs, and refuses what cannot run before anything does."""

import itertools
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..server.strategies import require_working
from ..study import plugins
from ..study.errors import EpsiloError
from .experiment import Configure, Experiment, Memo, fingerprint
from .faults import draw_faults
from .outline import Entry, Setting, Variant, label_settings
from .scenarios import Allotment, Scenario, allot
from .settings import Settings
from .trial import Run
from .varying import write_value

_MOST_RUNS = 100_000
_SCALARS = bool, int, float, str
_EPSILON, _NOISE = "privacy.epsilon", "privacy.noise"
_PLAIN = {_EPSILON: math.inf, _NOISE: "local", "privacy.mechanism": None} | dict.fromkeys(
    ["training.strategy", "training.strategy_options", "training.quantise"]
)
"""The changes that make a baseline."""
_SHAPING = "data", "tasks", "model", "split", "registries"
"""Variants that differ in one of these have baselines of their own."""

_logger = logging.getLogger(__name__)

Choice = dict[str, Any]
"""A value for each axis."""


@dataclass
class Schedule:
    variants: list[Variant] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)


def schedule_runs(configure: Configure, settings: Settings) -> Schedule:
    """Leave out a combination that is refused. A value that is refused in all is a mistake."""
    scheduler = _Scheduler(configure, settings)
    axes = scheduler.axes
    if (count := math.prod(map(len, axes.values())) * settings.repeats) > _MOST_RUNS:
        raise EpsiloError(f"This makes {count:,} runs, and the most is {_MOST_RUNS:,}. Vary less.")
    refusals: list[tuple[Choice, EpsiloError]] = []
    accepted: list[Choice] = []
    for values in itertools.product(*axes.values()):
        choice = dict(zip(axes, values, strict=True))
        try:
            scheduler.add(choice)
            accepted.append(choice)
        except EpsiloError as error:
            refusals.append((choice, error))
    schedule = scheduler.schedule
    for choice, error in refusals:
        label = label_settings(scheduler.describe(choice))
        if not accepted:
            raise error
        if any(all(other[key] != choice[key] for other in accepted) for key in axes):
            raise EpsiloError(f"With {label}: {error}")
        schedule.refused[label] = str(error)
    for reason in dict.fromkeys(schedule.refused.values()):
        labels = "; ".join(label for label, own in schedule.refused.items() if own == reason)
        _logger.warning(f"Left out: {labels}. {reason}")
    schedule.runs.sort(key=lambda run: (bool(run.entry.baseline), run.entry.variant, run.seed))
    return schedule


class _Scheduler:
    def __init__(self, configure: Configure, settings: Settings) -> None:
        self._configure, self._settings = configure, settings
        self._allotments, self._places, self._shapes = Memo(), dict[str, int](), set[str]()
        self._checked, self.schedule = Memo(), Schedule()
        for key in settings.vary:
            if key in Scenario.model_fields:
                option = "leave-one-out" if key == "without" else key.replace("_", "-")
                raise EpsiloError(f"vary: {key} is no key of a study. Use --{option}.")
        axes = settings.vary | {
            "split": settings.split,
            "registries": settings.registries,
            "share": sorted(settings.share, reverse=True),
            "drop_outs": settings.drop_outs,
            "faulty": settings.faulty,
            _NOISE: settings.noises,
            _EPSILON: sorted(settings.epsilons),
        }
        self.axes = {
            key: [value for place, value in enumerate(values) if value not in values[:place]]
            for key, values in axes.items()
        }

    def describe(self, choice: Choice) -> dict[str, Setting]:
        """Return what tells `choice` from the others, as the cells of a table."""
        described: dict[str, Setting] = {}
        for key, value in choice.items():
            if len(values := self.axes[key]) > 1:
                numeric = all(type(v) in (int, float) and math.isfinite(v) for v in values)
                described[key] = value if numeric or key == "faulty" else write_value(value)
        return described

    def add(self, choice: Choice) -> None:
        """Add all of the choice's runs, or refuse it and add none."""
        changes = {key: v for key, v in choice.items() if key not in Scenario.model_fields}
        scenario = Scenario(**{key: v for key, v in choice.items() if key not in changes})
        if scenario.split == "column" and scenario.registries != self.axes["registries"][0]:
            raise EpsiloError(
                "registries: The column decides their number. To vary it, give --split even."
            )
        experiment = self._configure(changes)
        if self._settings.membership and not experiment.training.held_back:
            raise EpsiloError(
                "membership: The test needs patients who are not trained on. Set "
                "training.held_back above 0."
            )
        allotment = self._allot(experiment, scenario)
        described = self.describe({k: v for k, v in choice.items() if k not in (_EPSILON, _NOISE)})
        absent: list[str | None] = [None]
        if self._settings.leave_one_out:
            if len(allotment.patients) < 2:
                raise EpsiloError("leave_one_out: There is only one registry. Give two or more.")
            absent += allotment.patients
        planned: list[tuple[Variant, Run]] = []
        for without in absent:
            variant = Variant(
                settings=described | ({"without": without} if len(absent) > 1 else {}),
                scenario=scenario.model_copy(update={"without": without}),
                patients=allotment.patients,
                delta=experiment.privacy.delta,
                colluders=experiment.privacy.colluders,
            )
            planned += [(variant, run) for run in self._repeat(experiment, allotment, variant)]
        shape = repr([own for own in described.items() if own[0].split(".")[0] in _SHAPING])
        if self._settings.baselines and shape not in self._shapes:
            kept = {k: v for k, v in changes.items() if not k.startswith("training.strategy")}
            noiseless, variant = self._configure(kept | _PLAIN), planned[0][0]
            planned += [(variant, run) for run in self._refer(noiseless, allotment, variant)]
            self._shapes.add(shape)
        for variant, run in planned:
            place = self._places.setdefault(repr(variant.settings), len(self._places))
            if place == len(self.schedule.variants):
                self.schedule.variants.append(variant)
            entry = run.entry.model_copy(update={"variant": place})
            self.schedule.runs.append(
                replace(run, entry=entry, objects=_find_objects(run.experiment))
            )

    def _allot(self, experiment: Experiment, scenario: Scenario) -> Allotment:
        populations = experiment.populations
        key = *map(id, populations), scenario.split, scenario.registries, scenario.share
        return self._allotments.recall(
            key, partial(allot, *populations, scenario, self._settings.seed)
        )

    def _repeat(
        self, experiment: Experiment, allotment: Allotment, variant: Variant
    ) -> Iterator[Run]:
        settings, scenario, privacy = self._settings, variant.scenario, experiment.privacy
        study, label = experiment.study, variant.label
        if scenario.drop_outs and experiment.plan.is_correlated and experiment.plan.masked:
            raise EpsiloError(
                f"drop_outs: With {privacy.noise} noise, {privacy.mechanism!r} needs every "
                "registry in every round. Use local noise, or another mechanism."
            )
        # A setting is the user's text, so a folder's name has only its letters and a digest.
        words = re.sub(r"[^a-z0-9]+", "-", label.lower())[:60].strip("-")
        ending = f"-{words}-{fingerprint(label)[:6]}" if label else ""
        for repeat in range(1, settings.repeats + 1):
            seed = settings.seed * 1000 + repeat
            faults = draw_faults(
                scenario,
                variant.members,
                rounds=experiment.training.rounds,
                quorum=(study and study.federation.min_registries) or 1,
                seed=seed,
            )
            for present in len(variant.members), len(variant.members) - scenario.drop_outs:
                trial = partial(require_working, experiment.training, present)
                self._checked.recall((experiment.training, present), trial)
            yield Run(
                entry=self._enter(
                    experiment,
                    f"epsilon-{privacy.epsilon:.12g}-{privacy.noise}-{repeat}{ending}",
                    repeat,
                    (scenario.model_dump(), settings.membership),
                ),
                experiment=experiment,
                members={name: allotment.training[name] for name in variant.members},
                testing=allotment.testing,
                seed=seed,
                fault=scenario.faulty,
                faults=faults,
                membership=settings.membership,
            )

    def _refer(
        self, experiment: Experiment, allotment: Allotment, variant: Variant
    ) -> Iterator[Run]:
        pooled = np.sort(np.concatenate(list(allotment.training.values())))
        dealing = variant.scenario.model_dump(include={"split", "registries", "share"})
        for name, records in [(None, pooled), *allotment.training.items()]:
            baseline = "pooled" if name is None else "alone"
            entry = self._enter(experiment, baseline, 1, (dealing, baseline, name))
            yield Run(
                entry=entry.model_copy(update={"baseline": baseline, "registry": name}),
                experiment=experiment,
                members={"one": records},
                testing=allotment.testing,
                seed=self._settings.seed * 1000 + 1,
            )

    def _enter(self, experiment: Experiment, name: str, repeat: int, more: object) -> Entry:
        options = {  # a name alone would not tell one strategy object from the next
            name: {k: v for k, v in getattr(own, "__dict__", {}).items() if type(v) in _SCALARS}
            for name, own in _find_objects(experiment).items()
        }
        decisive = experiment.fingerprint, options, self._settings.seed, repeat, more
        return Entry(
            fingerprint=fingerprint(*decisive)[:32],
            name=name,
            variant=0,
            epsilon=experiment.privacy.epsilon,
            noise=experiment.privacy.noise,
            repeat=repeat,
        )


def _find_objects(experiment: Experiment) -> dict[str, Any]:
    model = experiment.study and getattr(experiment.study.model, "name", None)
    named = experiment.privacy.mechanism, experiment.training.strategy, model
    return {name: own for name, own in plugins.registered().items() if name in named}

"""From a pilot sweep: the accuracy to expect with other patients, and the epsilon that it takes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import Field

from ..privacy.calibration import PATIENTS, calibrate
from ..privacy.noise import MAX_PATIENTS
from ..study.errors import EpsiloError, suggest
from ..study.fields import Epsilon, Noise
from ..study.frozen import Frozen
from ..study.schema import Privacy, Training
from ..study.validation import validate
from .curves import Curve, Numbers
from .outline import Variant, label_settings
from .results import Results, Row, load_results
from .scenarios import Registries
from .settings import Some

_LEAST_EPSILONS = 4
_SEARCHED = [float(f"{epsilon:.2g}") for epsilon in np.geomspace(0.05, 100, 160)] + [math.inf]
_PILOT = "Run `epsilo simulate` with --pilot"


class _Question(Frozen):
    patients: Some[Annotated[int, Field(ge=1, le=MAX_PATIENTS)]] | None
    registries: Some[Registries] | None
    epsilons: Some[Epsilon] | None
    accuracy: float | None = Field(gt=0, lt=1)


@dataclass(frozen=True)
class Forecast:
    accuracy: pl.DataFrame
    """`expected`, `low` and `high`, for each variant, noise mode, size and epsilon."""
    least_epsilon: pl.DataFrame
    """Where the `expected` accuracy reaches the wanted one, and where its range's ends do.

    It is `inf` if that takes more than 100, and null if no noise is still too much.
    """


@dataclass(frozen=True)
class _Pilot:
    """The runs that differ only in epsilon, size and repeat."""

    label: str
    noise: Noise
    points: list[tuple[Variant, float, float, int]]
    """Each run's variant, epsilon, accuracy and number of test records."""


def forecast(
    pilot: Results | str | Path,
    *,
    patients: int | Sequence[int] | None = None,
    registries: int | Sequence[int] | None = None,
    epsilons: Sequence[float] | None = None,
    accuracy: float | None = None,
    task: str | None = None,
) -> Forecast:
    """Forecast the accuracy of one task, or the mean over all, for patients like the pilot's.

    `patients` counts those of all registries together. With `accuracy`, also find the least epsilon
    that reaches it. Whatever is not given is as in the pilot.
    """
    given = {"patients": patients, "registries": registries, "epsilons": epsilons}
    question = validate(_Question, given | {"accuracy": accuracy})
    rows, least = list[Row](), list[Row]()
    for own in _gather(pilot if isinstance(pilot, Results) else load_results(pilot), task):
        curve, variant = _fit(own, question), max((p[0] for p in own.points), key=_count)
        asked = question.epsilons or sorted({epsilon for _, epsilon, *_ in own.points})
        sizes = question.patients or [_count(variant)]
        for size, count in itertools.product(sizes, question.registries or [len(variant.members)]):
            place = {
                "variant": own.label,
                "noise": own.noise,
                "patients": size,
                "registries": count,
            }
            dilute = np.vectorize(partial(_dilute, variant, own.noise, size, count))
            rows += [
                place | dict(zip(("epsilon", "expected", "low", "high"), figures, strict=True))
                for figures in zip(asked, *curve.predict(size, dilute(asked)), strict=True)
            ]
            if question.accuracy:
                least.append(place | _search(curve, size, dilute(_SEARCHED), question.accuracy))
    return Forecast(*(pl.DataFrame(table, infer_schema_length=None) for table in (rows, least)))


def _search(curve: Curve, patients: int, noise: Numbers, accuracy: float) -> Row:
    """`noise` is that of each epsilon in `_SEARCHED`."""
    expected, low, high = curve.predict(patients, noise)
    found: Row = {"accuracy": accuracy}
    for name, values in ("expected", expected), ("at_best", high), ("at_worst", low):
        reached = (values >= accuracy) & curve.covers(noise)
        found[name] = _SEARCHED[reached.argmax()] if reached.any() else None
    return found


def _gather(results: Results, task: str | None) -> list[_Pilot]:
    pilots: dict[tuple[str, Noise], _Pilot] = {}
    for entry, run in results.each_run():
        variant = results.outline.variants[entry.variant]
        scores = {score.task: score.figures for score in run.scores if score.registry is None}
        if task is not None and task not in scores:
            raise EpsiloError(f"No task is named {task!r}. {suggest(task, scores)}")
        chosen = [own for name, own in scores.items() if task in (None, name)]
        chosen = [own for own in chosen if "accuracy" in own]
        scored = [(own["accuracy"], own["records"]) for own in chosen if own.get("records")]
        if scored and variant.scenario.without is None:
            key = label_settings(variant.settings, "share", "registries"), entry.noise
            accuracies, tested = np.array(scored).T
            point = variant, entry.epsilon, accuracies.mean(), int(tested.max())
            pilots.setdefault(key, _Pilot(*key, [])).points.append(point)
    if not pilots:
        raise EpsiloError(f"No run of this sweep has an accuracy to forecast from. {_PILOT}.")
    return list(pilots.values())


def _fit(pilot: _Pilot, question: _Question) -> Curve:
    variants, epsilons, accuracies, tested = zip(*pilot.points, strict=True)
    if len(set(epsilons)) < _LEAST_EPSILONS or math.inf not in epsilons:
        raise EpsiloError(
            f"A forecast needs runs at {_LEAST_EPSILONS} epsilons or more, with inf among them. "
            f"{_PILOT}."
        )
    sizes = [_count(variant) for variant in variants]
    if max(sizes) < 1.5 * min(sizes) and set(question.patients or ()) - {max(sizes)}:
        raise EpsiloError(
            "This sweep does not show what more patients bring, since its runs have about as many "
            f"each. {_PILOT}, or with --share 1,0.5,0.25."
        )
    noise = [
        _dilute(variant, pilot.noise, size, len(variant.members), epsilon)
        for variant, epsilon, size in zip(variants, epsilons, sizes, strict=True)
    ]
    return Curve.fit(*map(np.array, (sizes, noise, accuracies)), tested=max(tested))


def _count(variant: Variant) -> int:
    return max(1, sum(variant.members.values()))


def _dilute(variant: Variant, mode: Noise, patients: int, registries: int, epsilon: float) -> float:
    """Return the noise for each patient in a count. Every release's is about proportional."""
    given = {"delta": variant.delta, "colluders": variant.colluders, "noise": mode}
    plan = calibrate(
        validate(Privacy, given | {"epsilon": float(epsilon)}), Training(), (PATIENTS,)
    )
    return plan.total_deviation(plan.by_statistic["patients"], registries=registries) / patients

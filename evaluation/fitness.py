"""Whether the patients that a model selects for a piece of research are the right ones."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..study.codes import UnreadableCode
from ..study.errors import EpsiloError, suggest
from .cases import Cases
from .intervals import Proportion
from .outcomes import Outcomes
from .verdicts import Check, Fitness, rate


def check_fitness(
    fitness: Fitness, outcomes: Outcomes, cases: Cases, confidence: float
) -> Iterator[Check]:
    """A patient is confirmed by a record's labels, and selected by its automatic codes."""
    wanted, patients = _locate(fitness, outcomes), outcomes.patients
    firsts = patients.grouping.starts[:-1]

    def anywhere(by_task: list[NDArray[np.bool_]]) -> NDArray[np.bool_]:
        return np.logical_or.reduceat(np.all(by_task, axis=0), firsts)

    codes, automatic = outcomes.choices.codes, outcomes.automatic
    known = anywhere([outcomes.counted[:, task] for task in wanted])
    confirmed = anywhere([np.isin(patients.labels[:, task], own) for task, own in wanted.items()])
    selected = known & anywhere(
        [np.isin(codes[:, task], own) & automatic[:, task] for task, own in wanted.items()]
    )
    both = int((confirmed & selected).sum())
    for name, least, among, whom in (
        ("recall", fitness.recall, int(confirmed.sum()), "confirmed patients are selected"),
        ("precision", fitness.precision, int(selected.sum()), "selected patients are confirmed"),
    ):
        bound = Proportion(both, among - both).least(confidence)
        finding = f"{both:,} of {among:,} {whom}, so at least {bound:.3f}; {least:g} is required"
        yield Check(gate="fitness", subject=name, result=rate(bound >= least), finding=finding)

    for subject, values in _list_traits(cases):
        own = values[firsts]
        first, second = (own[which & ~np.isnan(own)] for which in (confirmed, selected))
        if len(first) and len(second):
            gap, spread = (
                abs(first.mean() - second.mean()),
                np.sqrt((first.var() + second.var()) / 2),
            )
            difference = gap / max(spread, 1e-9)
            yield Check(
                gate="fitness",
                subject=subject,
                result=rate(difference <= fitness.imbalance),
                finding=f"the mean is {first.mean():.3g} among the confirmed and "
                f"{second.mean():.3g} among the selected; standardised, {difference:.2f} apart",
            )


def _list_traits(cases: Cases) -> Iterator[tuple[str, NDArray[np.float64]]]:
    if (ages := cases.ages()) is not None:
        yield "age", ages
    for by, groups in cases.groups.items():
        for name, records in groups.items() if ages is None or by.lower() != "age" else ():
            yield f"{by} {name}", np.bincount(records, minlength=len(cases.traits)).astype(float)


def _locate(fitness: Fitness, outcomes: Outcomes) -> dict[int, list[int]]:
    tasks, wanted = outcomes.model.study.tasks, {}
    for name, typed in fitness.select.items():
        if name not in tasks:
            raise EpsiloError(f"fitness.select: No task is named {name!r}. {suggest(name, tasks)}")
        codes, wanted[outcomes.fields[name]] = tasks[name].code_list, []
        for one in typed:
            try:
                if (code := codes.read(one)) is None:
                    raise UnreadableCode("leaves this task's code open")
            except UnreadableCode as error:
                raise EpsiloError(f"fitness.select.{name}: {one[:40]!r} {error}.") from None
            wanted[outcomes.fields[name]].append(codes.positions[code])
    return wanted

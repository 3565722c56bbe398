"""Judges a model on blind, labelled records: by set thresholds, and against the one in service."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from ..models.saved import Model
from ..records.sources import Files
from ..study.data import Data
from ..study.errors import EpsiloError, suggest
from .cases import Cases
from .fitness import check_fitness
from .outcomes import EVERYONE, Metric, Outcomes, Rows
from .verdicts import Check, Gates, Verdict, conclude, rate

_COMPARED: tuple[Metric, ...] = "accuracy", "recall"


def judge(
    gates: Gates, model: Model, cases: Cases | Files, *, against: Model | None = None
) -> Verdict:
    cases = cases if isinstance(cases, Cases) else Cases.read(cases, model.study, gates.by)
    cases = cases.unseen_by(*filter(None, [model, against]))
    groups = {
        f", {by} {name}": rows for by, own in cases.groups.items() for name, rows in own.items()
    }
    outcomes = Outcomes.of(model, cases.patients)
    checks = itertools.chain(
        _check_targets(gates, outcomes),
        _check_requirements(gates, outcomes, groups),
        _compare(gates, outcomes, against, {"": EVERYONE, **groups}) if against else (),
        check_fitness(gates.fitness, outcomes, cases, gates.confidence) if gates.fitness else (),
    )
    return conclude(gates, model, [cases.sha256], checks, against)


def _check_targets(gates: Gates, outcomes: Outcomes) -> Iterator[Check]:
    """Thresholds were set on other patients, and by someone else."""
    level = 1 - 2 * (1 - gates.confidence) / len(outcomes.fields)
    for name, field in outcomes.fields.items():
        if found := outcomes.proportion("precision", field).estimate(level):
            target = outcomes.model.study.abstention.target(name)
            yield Check(
                gate="target",
                subject=name,
                result=rate(found.high >= target - gates.comparison.tolerance),
                finding=f"what is coded automatically is {found.value:.3f} right, and the model's "
                f"own target is {target:g}",
            )


def _check_requirements(gates: Gates, outcomes: Outcomes, groups: dict) -> Iterator[Check]:
    for requirement in gates.require:
        if requirement.groups and not groups:
            raise EpsiloError(
                "require.groups: The records have no registry, sex, race or age. Name a column "
                "with the key `by`."
            )
        scopes = {"": EVERYONE, **(groups if requirement.groups else {})}
        for task in requirement.tasks or outcomes.model.study.tasks:
            if (field := outcomes.fields.get(task)) is None:
                hint = suggest(task, outcomes.fields)
                raise EpsiloError(f"require.tasks: The model has no task {task!r}. {hint}")
            for (scope, rows), (metric, least) in itertools.product(
                scopes.items(), requirement.figures.items()
            ):
                share = outcomes.proportion(metric, field, rows)
                bound = share.least(gates.confidence)
                seen = f"{share.hits / share.trials:.3f}" if share.trials else "undefined"
                patients = outcomes.count_patients(field, rows)
                small = scope and patients < gates.smallest_group
                yield Check(
                    gate="require",
                    subject=f"{task}{scope}",
                    result="not judged" if small else rate(bound >= least),
                    finding=f"{metric} is {seen} on {patients:,} patients, so at least "
                    f"{bound:.3f}; {least:g} is required",
                )


def _reads_no_more(old: Data, new: Data) -> bool:
    same = (old.numeric, old.categorical, old.events) == (new.numeric, new.categorical, new.events)
    text_is_there = bool(new.text) or not old.text
    return text_is_there and (same or old.is_text_only) and old.cases in (None, new.cases)


def _compare(gates: Gates, new: Outcomes, model: Model, scopes: dict[str, Rows]) -> Iterator[Check]:
    """Both models code the same records, so luck in the choice of patients mostly cancels."""
    ours, theirs = new.model.study.tasks, model.study.tasks
    if lost := [
        name for name in theirs if name not in ours or ours[name].codes != theirs[name].codes
    ]:
        for name in lost:
            finding = "the new model lacks this task, or has another list of codes"
            yield Check(gate="comparison", subject=name, result="failed", finding=finding)
        return
    if not _reads_no_more(model.study.data, new.model.study.data):
        raise EpsiloError(
            f"{model.study.name} reads other inputs, so the two cannot be compared on the same "
            "records. Measure each with `epsilo evaluate`, and promote with --force."
        )
    labels = new.patients.labels[:, [new.fields[name] for name in theirs]]
    old = Outcomes.of(model, replace(new.patients, labels=labels))
    # So many comparisons are made that each must be clearer than one alone would need to be.
    clear = -ndtri((1 - gates.confidence) / (len(theirs) * len(scopes) * len(_COMPARED)))
    for task, (scope, rows), metric in itertools.product(theirs, scopes.items(), _COMPARED):
        before, after = (np.array(o.tally(metric, o.fields[task], rows)) for o in (old, new))
        if not (before.any() and after.any()):
            continue
        was, now = (tally[0].sum() / tally.sum() for tally in (before, after))
        owners = new.patients.grouping.owners[rows]
        falls = np.bincount(owners, before[0] - was * before.sum(0)) / before.sum()
        falls -= np.bincount(owners, after[0] - now * after.sum(0)) / after.sum()
        # The variance that a change of no size would have, which a small group needs.
        luck = np.sqrt(falls @ falls + (was - now) ** 2 / len(np.unique(owners)))
        large = not scope and metric == "accuracy" and was - now > gates.comparison.tolerance
        yield Check(
            gate="comparison",
            subject=f"{task}{scope}",
            result=rate(not large and was - now <= clear * luck),
            finding=f"{metric} goes from {was:.3f} to {now:.3f}",
        )

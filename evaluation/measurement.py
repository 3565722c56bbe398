"""Exact figures on labelled records: overall, by registry and by subgroup."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..models.blueprint import Noised, choose_weighing, describe_patients
from ..models.corpus import Corpus
from ..models.quality import Estimate, Figures, Measures, Point
from ..models.saved import Model
from ..models.tabulation import Tabulation
from ..records.patients import INAPPLICABLE, UNREADABLE, Indices, Patients
from ..records.sources import Files
from ..study.kinds import FEW_CODES
from ..study.schema import Abstention
from ..study.tasks import Task
from ..study.validation import validate
from .assessment import CALIBRATION_GROUPS, assess, trace_curve
from .cases import Cases
from .choices import choose, require_classes
from .histograms import Layout
from .intervals import estimate_calibration_error, estimate_macro_f1
from .metrics import count_codes
from .outcomes import EVERYONE, Outcomes, Rows
from .panel import Panel
from .tables import compare_tables

_CONFUSIONS = 10


class Measured(Figures):
    """Of records. Precision is `retained_accuracy`."""

    records: int
    patients: int
    recall: Estimate | None = None
    jaccard: Estimate | None = None


@dataclass(frozen=True)
class Confusion:
    label: str
    predicted: str
    records: int


@dataclass(frozen=True)
class Evaluation:
    model: str
    data: str
    """Both are SHA-256 hashes."""
    tasks: dict[str, Measured]
    groups: dict[str, dict[str, dict[str, Measured]]]
    """By column, group and task."""
    confusions: dict[str, list[Confusion]]
    curves: dict[str, tuple[Point, ...]]


@dataclass(frozen=True)
class Survey:
    """As an `Evaluation`, for tasks that give no one code."""

    model: str
    data: str
    tasks: dict[str, Measures]
    groups: dict[str, dict[str, dict[str, Measures]]]


def list_figures(task: Task, measures: Measures) -> dict[str, float | None]:
    """Return the values alone, of all the figures that such a task has."""
    is_short = len(task.code_list.codes) <= FEW_CODES
    names = {
        "survival": ["c_index"],
        "labels": ["auroc"] * is_short + ["micro_f1", "macro_f1"],
        "counts": ["intervals_held"],
    }[task.family]
    figures = {name: (own := getattr(measures, name)) and own.value for name in names}
    errors = {"mean_error": measures.mean_error} if task.family == "counts" else {}
    return {"records": measures.records, **figures, **errors}


def survey(
    model: Model, patients: Patients, corpus: Corpus | None = None
) -> Callable[[Indices], dict[str, Measures]]:
    """Return a function that measures a model of survival or of several codes on some records."""
    panel, corpus = Panel(model.study, model.blueprint), corpus or Corpus.of(model.study, patients)
    return partial(
        panel.measure,
        panel.conclude(model.coder, corpus, np.arange(len(patients.labels))),
        patients,
    )


def evaluate(
    model: Model, cases: Cases | Files, *, by: Sequence[str] | None = None
) -> Evaluation | Survey:
    cases = cases if isinstance(cases, Cases) else Cases.read(cases, model.study, by)
    cases = cases.unseen_by(model)
    if isinstance(model.coder, Tabulation):
        compared = compare_tables(model.study, model.coder, cases.patients)
        return Survey(model.sha256, cases.sha256, compared, {})
    if model.study.family != "class":
        on = survey(model, cases.patients)
        parts = {by: {n: on(rows) for n, rows in own.items()} for by, own in cases.groups.items()}
        return Survey(model.sha256, cases.sha256, on(np.arange(len(cases.patients.labels))), parts)
    groups, outcomes = cases.groups, Outcomes.of(model, cases.patients)

    def measure(rows: Rows) -> dict[str, Measured]:
        return {name: _measure(outcomes, field, rows) for name, field in outcomes.fields.items()}

    return Evaluation(
        model.sha256,
        cases.sha256,
        measure(EVERYONE),
        {by: {name: measure(rows) for name, rows in own.items()} for by, own in groups.items()},
        {name: _list_confusions(outcomes, name) for name in model.study.tasks},
        {name: _trace(outcomes, field) for name, field in outcomes.fields.items()},
    )


def recalibrate(model: Model, cases: Cases | Files, **wanted: float) -> Model:
    """Return `model` with confidences and thresholds from labelled records that it has not seen.

    `wanted` are keys of a study's `[abstention]`. The result carries no guarantee.
    """
    require_classes(model.study)
    cases = cases if isinstance(cases, Cases) else Cases.read(cases, model.study, ())
    given = model.study.abstention.model_dump(exclude={"tasks"} if "accuracy" in wanted else None)
    study = model.study.model_copy(update={"abstention": validate(Abstention, given | wanted)})
    patients = cases.unseen_by(model).patients
    weighing = choose_weighing(Noised(describe_patients(patients.grouping).sum(axis=0), 0), 1)
    layout = Layout(study, blueprint := model.blueprint.model_copy(update={"weighing": weighing}))
    choices = choose(model.coder, Corpus.of(study, patients))
    counts = layout.count(choices, patients.labels, patients.grouping.owners).sum(axis=0)
    assessment = assess(study, blueprint, Noised(counts @ layout.encoding, 0))
    kind = "adapted" if model.provenance.kind == "adapted" else "recalibrated"
    provenance = model.provenance.model_copy(update={"kind": kind})
    return replace(model, study=study, assessment=assessment, provenance=provenance)


def _measure(outcomes: Outcomes, field: int, rows: Rows) -> Measured:
    counted = outcomes.counted[rows, field]
    sizes = {"records": int(counted.sum()), "patients": outcomes.count_patients(field, rows)}
    if not counted.any():
        return Measured.model_validate(sizes)
    clustering = outcomes.clustering(*outcomes.tally("accuracy", field, rows), rows)
    figures: dict[str, object] = {
        name: outcomes.proportion(name, field, rows).estimate()
        for name in ("accuracy", "coverage", "recall", "jaccard")
    }
    figures["retained_accuracy"] = outcomes.proportion("precision", field, rows).estimate()
    if field < outcomes.patients.labels.shape[1]:
        own = (a[rows, field][counted] for a in (outcomes.choices.codes, outcomes.patients.labels))
        hits, misses = count_codes(*own)
        figures["macro_f1"] = estimate_macro_f1(hits, misses, clustering=clustering)
        figures["macro_f1_codes"] = len(hits)
    right, confidences = (a[rows, field][counted] for a in (outcomes.right, outcomes.confidences))
    groups = np.array_split(np.argsort(confidences, kind="stable"), CALIBRATION_GROUPS)
    gaps = np.array([(right[own] - confidences[own]).sum() for own in groups], float)
    luck = np.array([right[own].var() * len(own) + 0.5 if len(own) else 0 for own in groups])
    figures["calibration_error"] = estimate_calibration_error(gaps, luck * clustering, len(right))
    return Measured.model_validate(sizes | figures)


def _list_confusions(outcomes: Outcomes, task: str) -> list[Confusion]:
    field, codes = outcomes.fields[task], outcomes.model.study.tasks[task].code_list.codes
    wrong = outcomes.counted[:, field] & ~outcomes.right[:, field]
    pairs = (a[wrong, field].tolist() for a in (outcomes.patients.labels, outcomes.choices.codes))
    names = dict(enumerate(codes)) | {UNREADABLE: "(unreadable)", INAPPLICABLE: "(screened out)"}
    return [
        Confusion(names[label], names.get(predicted, "(none)"), count)
        for (label, predicted), count in Counter(zip(*pairs, strict=True)).most_common(_CONFUSIONS)
    ]


def _trace(outcomes: Outcomes, field: int) -> tuple[Point, ...]:
    counted = outcomes.counted[:, field]
    order = np.argsort(-outcomes.choices.chances[counted, field], kind="stable")
    right = np.cumsum(outcomes.right[counted, field][order], dtype=np.float64)
    return trace_curve(np.arange(1.0, len(right) + 1), right) if len(right) else ()

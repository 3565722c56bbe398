"""The model card: what a model does, how it was made, and what it guarantees."""

import re
from collections.abc import Iterable, Sequence

from ..study.guarantee import format_epsilon
from ..study.provenance import Ancestor, Provenance, name_statistic
from ..study.schema import Study
from ..study.wording import describe_study
from .blueprint import Blueprint
from .quality import MEASURED, NOT_ASSESSED, NOT_MEASURED, TABLES, Assessment, Reliability

_LOCAL = (
    "**This model carries no guarantee, and must stay at the registry that {}.** {} fitted to that "
    "registry's records without noise. The model that it started from promises what follows.\n\n"
)
_STANDING = {
    "federated": "",
    "simulated": "**This model carries no guarantee.** It comes from a simulation, whose noise "
    "follows from a seed. Protect it as you would the records. A real study with the same plan "
    "would promise what follows.\n\n",
    "adapted": _LOCAL.format("adapted it", "It was"),
    "recalibrated": _LOCAL.format("recalibrated it", "Its thresholds were"),
}


def write_card(
    study: Study,
    blueprint: Blueprint,
    provenance: Provenance,
    assessment: Assessment | None,
    sha256: str,
) -> str:
    """Return the card, in Markdown."""
    guarantee = provenance.guarantee
    about = {"Purpose": study.purpose, "IRB": study.irb, "Agreement": study.agreement}
    paperwork = "".join(f"- {key}: {_plain(text)}\n" for key, text in about.items() if text)
    roster = _table(
        ["Registry", "Fingerprint"],
        ([_plain(n), _plain(own or "simulated")] for n, own in provenance.registries.items()),
    )
    plan = _table(
        ["Release", "Patients", "Steps", "Sampling rate", "Bound", "Noise multiplier", "Method"],
        (
            [
                _plain(name_statistic(release.statistic).capitalize()),
                _plain(release.part.replace("_", " ")),
                f"{release.steps:,}",
                *(f"{x:.4g}" for x in (release.sampling_rate, release.bound)),
                f"{release.noise_multiplier:.4g}",
                _plain(release.method),
            ]
            for release in provenance.releases
        ),
    )
    if study.family == "class":
        results = _write_results(assessment, provenance, blueprint.weighing.cap)
    else:
        results = _write_measures(study, assessment)
    return f"""# {_plain(study.name)}

{_plain(describe_study(study))}. Made with Epsilo.

{paperwork}- Cohorts: {_name_cohorts(study.data.cohorts)}
- SHA-256 of `model.safetensors`: `{sha256}`

{_write_tasks(study, blueprint)}

## Results

{results}

## Guarantee

{_STANDING[provenance.kind]}{guarantee.explain()}

| Observer | ε at δ = {guarantee.delta:g} |
|---|---|
| The public, given this model | {format_epsilon(guarantee.public)} |
| Another registry | {format_epsilon(guarantee.registry)} |
| The coordinator | {format_epsilon(guarantee.coordinator)} |
| The public, for a patient in two registries | {format_epsilon(guarantee.in_two)} |

## Roster

{roster}

## Plan

This is all that left the registries. They held back {100 * study.training.held_back:g}% of their \
patients. Each patient is in one part, so the study costs what its dearer part does.

{plan}
{_write_ancestry(provenance.ancestors)}"""


def _write_tasks(study: Study, blueprint: Blueprint) -> str:
    if blueprint.codes:
        return _table(
            ["Task", "Codes in its list", "Codes with weights of their own"],
            (
                [_plain(name), f"{len(task.code_list.codes):,}", f"{len(kept):,}"]
                for (name, task), kept in zip(study.tasks.items(), blueprint.codes, strict=False)
            ),
        )
    return _table(
        ["Task", "Kind", "By", "Intervals end at"],
        (
            [
                _plain(name),
                task.kind,
                _plain(", ".join(task.by)),
                ", ".join(f"{end:g}" for end in task.intervals[1:]),
            ]
            for name, task in study.tasks.items()
        ),
    )


def _write_measures(study: Study, assessment: Assessment | None) -> str:
    if study.family == "counts":
        return TABLES
    if assessment is None:
        return NOT_MEASURED
    rows = ([_plain(name), f"{own.patients:,}", own] for name, own in assessment.measures.items())
    return f"{MEASURED}\n\n{_table(['Task', 'Patients', 'Figures'], rows)}"


def _write_results(assessment: Assessment | None, provenance: Provenance, cap: float) -> str:
    if assessment is None:
        return NOT_ASSESSED
    tasks = {_plain(name): own for name, own in assessment.tasks.items()}
    source = "held-back patients, and the intervals include the noise"
    weighing = f"A patient's records count as at most {cap:.2g}."
    if provenance.kind in ("adapted", "recalibrated"):
        source, weighing = "one registry's own records", ""
    figures = _table(
        ["Task", "Patients", "Accuracy", "Macro-F1 of common codes", "Calibration error"],
        ([name, f"{own.patients:,}", *_describe_figures(own)] for name, own in tasks.items()),
    )
    service = _table(
        ["Task", "Target", "Coded automatically", "Accuracy of those"],
        (
            [name, f"{own.target:g}", own.figures.coverage or "none", own.figures.retained_accuracy]
            for name, own in tasks.items()
        ),
    )
    reasons = "".join(f"\n- {n}: {_plain(own.reason)}" for n, own in tasks.items() if own.reason)
    return f"""Each figure has its 95% interval. They are from {source}. \
{weighing} Rare codes cannot be measured so, and do worse; `epsilo evaluate` has them.

{figures}

Each threshold meets its target with {100 * assessment.confidence:g}% confidence, on patients like \
those.

{service}
{reasons}""".rstrip()


def _describe_figures(own: Reliability) -> list[object]:
    figures = own.figures
    f1 = figures.macro_f1 and f"{figures.macro_f1}, {figures.macro_f1_codes} codes"
    return [figures.accuracy, f1, figures.calibration_error]


def _table(header: list[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join(str(cell or "") for cell in row) for row in (header, *rows)]
    return "\n".join(
        f"| {line} |" for line in (lines[0], " | ".join(["---"] * len(header)), *lines[1:])
    )


def _write_ancestry(ancestors: tuple[Ancestor, ...]) -> str:
    if not ancestors:
        return ""
    rows = "\n".join(
        f"| {_plain(earlier.name)} | `{earlier.sha256}` | {_name_cohorts(earlier.cohorts)} | "
        f"{format_epsilon(earlier.guarantee.public)} | {earlier.guarantee.delta:g} |"
        for earlier in ancestors
    )
    return f"""
## Inherited spend

This study went on from these models, the latest first. A patient whom several of them and this one
read bears all of those costs. Each registry's ledger has the exact total.

| Study | SHA-256 | Cohorts | ε | δ |
|---|---|---|---|---|
{rows}
"""


def _name_cohorts(cohorts: tuple[str, ...] | None) -> str:
    return ", ".join(map(_plain, cohorts)) if cohorts else "all at the time"


def _plain(text: str) -> str:
    """Return a user's text so that Markdown shows it as it is."""
    return re.sub(r"[\\`*_\[\]<>|&#!~]", r"\\\g<0>", " ".join(text.split()))

"""The commands that measure and judge a model on exact records."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ..study.errors import EpsiloError
from .homes import By, given, open_registry
from .local import Linkage, MappingPath, open_source
from .output import Device, Json, new_app, say, say_json, say_table

if TYPE_CHECKING:
    from ..evaluation.cases import Cases
    from ..evaluation.measurement import Evaluation, Survey
    from ..evaluation.verdicts import Verdict
    from ..models.quality import Figures
    from ..models.saved import Model
    from ..records.sources import Source

app = new_app()

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A model's folder. With a registry's home, also a study's name, a hash or `current`.",
    ),
]
OwnHome = Annotated[
    Path | None, Option("--home", envvar="EPSILO_HOME", help="A registry's home folder.")
]
Labelled = Annotated[
    list[Path] | None,
    Argument(help="Labelled reports that it has not seen. By default, the home's held-back ones."),
]
GatesPath = Annotated[Path | None, Option("--gates", help="A TOML file of thresholds.")]

_NO_RECORDS = "Give a file of labelled reports, or a registry's --home."
_SHOWN_CONFUSIONS = 3
_SHOWN_COVERAGES = 0.2, 0.4, 0.6, 0.8, 0.9, 1.0


def find_folder(model: str, home: Path | None) -> Path:
    if Path(model).exists():
        return Path(model)
    if home is None:
        raise EpsiloError(
            f"{model}: There is no such folder. Give a model's, or a registry's --home to name one "
            "of its models."
        )
    from ..client.shelf import find_model

    return find_model(open_registry(home), model).folder


def open_model(model: str, home: Path | None, device: str) -> Model:
    folder = find_folder(model, home)
    from ..models.saved import load_model

    return load_model(folder, device=device)


def _read_cases(
    model: Model, source: Source | None, home: Path | None, by: list[str] | None
) -> Cases:
    if source is not None:
        from ..evaluation.cases import Cases

        return Cases.read(source, model.study, by)
    if home is None:
        raise EpsiloError(_NO_RECORDS)
    from ..client.oversight import read_held_back

    return read_held_back(open_registry(home), model, by=by)


@app.command(epilog="Example: epsilo evaluate model/ labelled.csv --json")
def evaluate(
    model: ModelName,
    records: Labelled = None,
    by: Annotated[
        list[str] | None,
        Option(help="A column to group by. Repeatable. By default: registry, sex, race and age."),
    ] = None,
    mapping: MappingPath = None,
    linkage: Linkage = None,
    home: OwnHome = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Measure a model on labelled reports. The figures are exact, so keep them here."""
    from ..evaluation import measurement

    opened = open_model(model, home, device)
    with open_source(records, mapping, linkage) as source:
        found = measurement.evaluate(opened, _read_cases(opened, source, home, by))
    if json:
        return say_json(found)
    _say_survey(found) if isinstance(found, measurement.Survey) else _say_evaluation(found)


def _say_survey(found: Survey) -> None:
    groups = {f"{by} {name}": own for by, all in found.groups.items() for name, own in all.items()}
    say_table(
        ["Task", "Among", "Patients", "Figures, with 95% intervals"],
        (
            [task, among, f"{measures[task].patients:,}", measures[task]]
            for task in found.tasks
            for among, measures in ({"everyone": found.tasks} | groups).items()
        ),
    )


def _say_figures(tasks: Mapping[str, Figures], macro_f1: str = "Macro-F1") -> None:
    say_table(
        ["Task", "Accuracy", macro_f1, "Calibration error"],
        (
            [n, f.accuracy or "", f.macro_f1 or "", f.calibration_error or ""]
            for n, f in tasks.items()
        ),
    )
    say()
    say_table(
        ["Task", "Coded automatically", "Accuracy of those"],
        ([n, f.coverage or "none", f.retained_accuracy or ""] for n, f in tasks.items()),
    )


def _say_evaluation(found: Evaluation) -> None:
    largest = max(found.tasks.values(), key=lambda own: own.records)
    say(f"{largest.patients:,} patients, {largest.records:,} records, with 95% intervals\n")
    _say_figures(found.tasks)
    for column, groups in found.groups.items():
        say(f"\nAccuracy by {column}")
        rows = (
            [
                name,
                f"{max(f.patients for f in own.values()):,}",
                *(f.accuracy or "" for f in own.values()),
            ]
            for name, own in groups.items()
        )
        say_table(["", "Patients", *found.tasks], rows)
    say("\nAccuracy of the surest records")
    say_table(
        ["", *(f"{share:.0%}" for share in _SHOWN_COVERAGES)],
        (
            [name]
            + [
                f"{next(p for p in curve if p.coverage >= s).accuracy:.3f}"
                for s in _SHOWN_COVERAGES
            ]
            for name, curve in found.curves.items()
            if curve
        ),
    )
    say("\nCommonest confusions")
    say_table(
        ["Task", "Label", "Predicted", "Records"],
        (
            [task, *vars(confusion).values()]
            for task, own in found.confusions.items()
            for confusion in own[:_SHOWN_CONFUSIONS]
        ),
    )


@app.command(epilog="Example: epsilo recalibrate model/ labelled.csv --out our-model/")
def recalibrate(
    model: ModelName,
    out: Annotated[Path, Option(help="A new folder for the recalibrated model.")],
    records: Labelled = None,
    accuracy: Annotated[
        float | None, Option(help="The target of what is coded alone. By default, the study's.")
    ] = None,
    confidence: Annotated[float | None, Option(help="With which it must be met.")] = None,
    mapping: MappingPath = None,
    linkage: Linkage = None,
    home: OwnHome = None,
    device: Device = "auto",
) -> None:
    """Set confidences and thresholds on your own records. It costs nothing, and stays here."""
    from ..evaluation import measurement
    from ..records.drafts import require_unused

    require_unused(out)
    opened, wanted = (
        open_model(model, home, device),
        given(accuracy=accuracy, confidence=confidence),
    )
    with open_source(records, mapping, linkage) as source:
        cases = _read_cases(opened, source, home, [])
        (recalibrated := measurement.recalibrate(opened, cases, **wanted)).save(out)
    assert recalibrated.assessment is not None
    tasks = recalibrated.assessment.tasks
    _say_figures({name: own.figures for name, own in tasks.items()}, "Macro-F1 of common codes")
    say("".join(f"\n{name}: {own.reason}" for name, own in tasks.items() if own.reason))
    say(f"Wrote {out}. It carries no guarantee, so protect it as you would the records.")


@app.command(epilog="Example: epsilo gate gates.toml model/ labelled.csv --against old-model/")
def gate(
    gates: Annotated[Path, Argument(help="A TOML file of thresholds.")],
    model: ModelName,
    records: Labelled = None,
    against: Annotated[
        str | None, Option(help="A model to compare with. By default, the home's in service.")
    ] = None,
    mapping: MappingPath = None,
    linkage: Linkage = None,
    home: OwnHome = None,
    by: By = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Judge a model. The exit status is 1 if it fails. With a home, the verdict is logged."""
    from ..client import oversight
    from ..evaluation.gates import judge
    from ..evaluation.verdicts import load_gates

    thresholds, opened = load_gates(gates), open_model(model, home, device)
    rival = None if against is None else open_model(against, home, device)
    with open_source(records, mapping, linkage) as source:
        if home is not None:
            registry = open_registry(home)
            rival = rival or oversight.load_in_service(registry, device=device)
            verdict = oversight.vet(registry, thresholds, opened, source, against=rival, by=by)
        elif source is not None:
            verdict = judge(thresholds, opened, source, against=rival)
        else:
            raise EpsiloError(_NO_RECORDS)
    _conclude(verdict, json, is_logged=home is not None)


@app.command(epilog="Example: epsilo drift model/ last-quarter.csv this-quarter.csv")
def drift(
    model: ModelName,
    earlier: Annotated[Path, Argument(help="One period's reports: a file, folder or pattern.")],
    later: Annotated[Path, Argument(help="Another's. Neither needs labels.")],
    gates: GatesPath = None,
    mapping: MappingPath = None,
    linkage: Linkage = None,
    home: OwnHome = None,
    by: By = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Look for changes between two periods. The exit status is 1 if there are any."""
    from dataclasses import replace

    from ..client import oversight
    from ..evaluation.drift import check_drift
    from ..evaluation.verdicts import load_gates

    thresholds = None if gates is None else load_gates(gates)
    registry, opened = home and open_registry(home), open_model(model, home, device)
    with open_source([earlier], mapping, linkage) as source:
        verdict = check_drift(opened, source, replace(source, paths=(later,)), thresholds)
    if registry:
        oversight.record(registry, verdict, by=by)
    _conclude(verdict, json, is_logged=home is not None)


def _conclude(verdict: Verdict, json: bool, *, is_logged: bool) -> None:
    if json:
        say_json(verdict)
    else:
        say_verdict(verdict)
        say("The verdict is in the signed log." if is_logged else "Give --home to log the verdict.")
    raise typer.Exit(0 if verdict.passed else 1)


def say_verdict(verdict: Verdict) -> None:
    for check in verdict.checks:
        if check.result != "passed":
            say(f"{check.result.capitalize()} ({check.gate}): {check.subject}: {check.finding}.")
    passed = sum(check.result == "passed" for check in verdict.checks)
    outcome = "PASSED" if verdict.passed else "FAILED"
    say(f"{outcome}. Of {len(verdict.checks):,} checks, {passed:,} passed; --json lists them all.")

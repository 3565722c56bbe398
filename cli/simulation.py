"""The researcher's commands."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..study.errors import EpsiloError
from .local import Linkage, MappingPath, Overwrite, StudyPath
from .output import Device, Json, new_app, say, say_json, say_table, show_progress

if TYPE_CHECKING:
    from polars import DataFrame

    from ..simulation.results import Results


app = new_app()

Seed = Annotated[int, Option(help="The same seed gives the same result.")]


@app.command(epilog="Example: epsilo demo")
def demo(
    out: Annotated[Path | None, Option(help="A new folder. By default, epsilo-demo.")] = None,
) -> None:
    """Run the whole product on generated reports. It takes about a minute."""
    with show_progress() as progress:
        from ..simulation.demo import run_demo

        folder, results = run_demo(out, progress=progress)
    say(f"A coordinator and three registry processes trained {folder / 'model'}. In simulation:\n")
    _say_results(results, folder / "sweep")


@app.command(
    epilog="Example: epsilo simulate study.toml --train train.parquet --test test.parquet "
    "--epsilon 1,3,8,inf --out sweep/"
)
def simulate(
    study_path: StudyPath,
    train: Annotated[Path, Option(help="Labelled reports: a file, a folder or a pattern.")],
    test: Annotated[
        Path | None, Option(help="Reports to score on. By default, the held-back patients.")
    ] = None,
    mapping: MappingPath = None,
    linkage: Linkage = None,
    out: Annotated[Path, Option(help="A new folder for the results.")] = Path("sweep"),
    epsilon: Annotated[
        str | None, Option(help="A list, in which inf means no noise. By default, the study's.")
    ] = None,
    noise: Annotated[
        str | None, Option(help="A list of shared, local and central. By default, the study's.")
    ] = None,
    repeats: Annotated[int | None, Option(help="Runs of each setting. By default, 1.")] = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="A study's key and its values. Give it once for each key."),
    ] = None,
    registry_column: Annotated[
        str | None, Option(help="The column that names each record's registry.")
    ] = None,
    registries: Annotated[
        str, Option(help="A list of how many to split the patients among, unless a column does.")
    ] = "6",
    split: Annotated[
        str | None,
        Option(help="A list of column, even, labels:A and sizes:A. A small A is uneven."),
    ] = None,
    share: Annotated[
        str | None, Option(help="A list of the shares of the patients to train on, like 1,0.5.")
    ] = None,
    drop_outs: Annotated[
        str | None, Option(help="A list of how many registries leave during training.")
    ] = None,
    faulty: Annotated[
        str | None,
        Option(help="A list of none, labels and reversed: the largest registry's fault."),
    ] = None,
    leave_one_out: Annotated[
        bool, Option("--leave-one-out", help="Also train without each registry in turn.")
    ] = False,
    membership: Annotated[
        bool, Option("--membership", help="Try to tell each model's training patients from others.")
    ] = False,
    pilot: Annotated[
        bool, Option("--pilot", help="Default to the epsilons, shares and repeats for a forecast.")
    ] = False,
    baselines: Annotated[
        bool, Option(help="Also train without noise: pooled, and at each registry alone.")
    ] = True,
    adapt: Annotated[
        bool, Option("--adapt", help="Also score each registry's adaptation of each model.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Keep the runs that --out has, and do only the others.")
    ] = False,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto or local."),
    ] = None,
    workers: Annotated[
        int | None, Option(help="The most runs at once. By default, as many as fit.")
    ] = None,
    cpus: Annotated[int, Option(help="Cores for each run.")] = 1,
    gpus: Annotated[
        float | None, Option(help="With --ray, the share of a GPU for each run. By default, one.")
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Map epsilon to accuracy, with simulated registries."""
    from ..records.sources import Source
    from ..simulation.varying import read_variations

    training = Source.of(train, mapping=mapping, linkage=linkage)
    lists: dict[str, Any] = {
        "epsilons": _read_list("--epsilon", epsilon, float, like="0.5,3,inf"),
        "noises": _read_list("--noise", noise, str.lower),
        "vary": read_variations(vary or ()),
        "registries": _read_list("--registries", registries, int, like="3,6"),
        "split": _read_list("--split", split, str),
        "share": _read_list("--share", share, float, like="1,0.5"),
        "drop_outs": _read_list("--drop-outs", drop_outs, int, like="0,2"),
        "faulty": _read_list("--faulty", faulty, str.lower),
    }
    with show_progress() as progress:
        from ..simulation.study_sweep import sweep

        results = sweep(
            study_path,
            replace(training, progress=progress),
            None if test is None else replace(training, paths=(test,), progress=progress),
            **lists,
            repeats=repeats,
            registry_column=registry_column,
            leave_one_out=leave_one_out,
            membership=membership,
            pilot=pilot,
            baselines=baselines,
            adapt=adapt,
            out=out,
            resume=resume,
            ray=ray,
            workers=workers,
            cpus=cpus,
            gpus=gpus,
            seed=seed,
            device=device,
            progress=progress,
        )
    if json:
        summary, refused = results.summary().to_dicts(), results.outline.refused
        return say_json({"report": out / "report.html", "summary": summary, "refused": refused})
    _say_results(results, out)


@app.command(epilog="Example: epsilo forecast pilot/ --patients 20000 --accuracy 0.9")
def forecast(
    pilot: Annotated[Path, Argument(help="The folder of `epsilo simulate --pilot`.")],
    patients: Annotated[
        str | None, Option(help="A list of totals over all registries. By default, the pilot's.")
    ] = None,
    registries: Annotated[str | None, Option(help="A list. By default, the pilot's.")] = None,
    epsilon: Annotated[str | None, Option(help="A list. By default, the pilot's.")] = None,
    accuracy: Annotated[
        float | None, Option(help="Also find the least epsilon that reaches this.")
    ] = None,
    task: Annotated[str | None, Option(help="By default, the mean over the tasks.")] = None,
    json: Json = False,
) -> None:
    """Forecast accuracy with more patients, from a pilot sweep. Also the epsilon that it takes."""
    from ..simulation import forecasts

    found = forecasts.forecast(
        pilot,
        patients=_read_list("--patients", patients, int, like="5000,20000"),
        registries=_read_list("--registries", registries, int, like="3,6"),
        epsilons=_read_list("--epsilon", epsilon, float, like="0.5,3,inf"),
        accuracy=accuracy,
        task=task,
    )
    if json:
        return say_json({name: table.to_dicts() for name, table in vars(found).items()})
    size = {"noise": "Noise", "patients": "Patients", "registries": "Registries"}
    ends = {"epsilon": "Epsilon", "expected": "Accuracy", "low": "Low", "high": "High"}
    _say_frame(found.accuracy, size | ends)
    if accuracy is not None:
        say(f"\nThe least epsilon for an accuracy of {accuracy:g}:\n")
        ends = {"expected": "Expected", "at_best": "At best", "at_worst": "At worst"}
        words = {None: "out of reach", math.inf: "over 100"}
        _say_frame(found.least_epsilon, size | ends, lambda e: words.get(e) or f"{e:g}")


def _read_list[T](
    option: str, listed: str | None, read: Callable[[str], T], *, like: str = ""
) -> list[T] | None:
    if listed is None:
        return None
    try:
        return [read(value.strip()) for value in listed.split(",") if value.strip()]
    except ValueError:
        raise EpsiloError(f"{option}: {listed!r} is not a list like {like}.") from None


def _say_frame(
    frame: DataFrame,
    titles: dict[str, str],
    show: Callable[[Any], str] = lambda figure: "undefined" if figure is None else f"{figure:.3f}",
) -> None:
    def write(column: str, value: Any) -> str:
        if column == "epsilon":
            return f"{value:g}"
        return str(value) if isinstance(value, str | int) else show(value)

    titles = {column: title for column, title in titles.items() if column in frame}
    if "variant" in frame and any(frame["variant"]):
        titles["variant"] = "Variant"
    say_table(titles.values(), ([write(c, row[c]) for c in titles] for row in frame.to_dicts()))


def _say_results(results: Results, folder: Path) -> None:
    from ..models.quality import TITLES
    from ..simulation.tables import tabulate_references

    titles = {"noise": "Noise", "epsilon": "Epsilon", "accuracy": "Accuracy"}
    titles |= TITLES | {"mean_error": "Mean error", "coverage": "Coded automatically"}
    _say_frame(summary := results.summary(), titles | {"membership_auc": "Attack's AUC"})
    if len(references := tabulate_references(results)):
        say("\nWith no noise, on all records pooled and at a registry alone:\n")
        _say_frame(references, {"baseline": "Baseline"} | titles)
    if "coverage" in summary and summary["coverage"].max() == 0:
        say("\nThe held-back patients did not show the study's abstention.accuracy for any task.")
    say(f"\nThe report is {(folder / 'report.html').absolute()}")


@app.command(epilog="Example: epsilo synth --patients 5000 --out reports.csv --study study.toml")
def synth(
    out: Annotated[Path, Option(help="The CSV, Parquet or Excel file to write.")],
    patients: Annotated[int, Option(help="How many. Each has one report or more.")] = 5000,
    registries: Annotated[int, Option(help="How many, each with its own style.")] = 6,
    study: Annotated[
        Path | None, Option(help="Also write a study file for the reports, here.")
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Generate pathology reports of invented patients."""
    from ..records.drafts import require_unused
    from ..simulation.synthetic import write_reports, write_study

    if not overwrite:
        require_unused(out, "Give --overwrite")
    if study is not None:
        require_unused(study)
    with show_progress() as progress:
        write_reports(out, patients, registries=registries, seed=seed, progress=progress)
    if study is not None:
        write_study(study)
    say(f"Wrote the reports of {patients:,} patients to {out}")

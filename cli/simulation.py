"""The researcher's commands."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..study.errors import EpsiloError
from . import quality, registry, service
from .local import Linkage, MappingPath, Overwrite, StudyPath
from .output import Device, Json, new_app, say, say_json, say_table, show_progress

if TYPE_CHECKING:
    from ..simulation.results import Results

app = new_app()
app.add_typer(service.app)
app.add_typer(quality.app)
registry.app.add_typer(service.registry)

Seed = Annotated[int, Option(help="The same seed gives the same result.")]


@app.command(epilog="Example: epsilo demo")
def demo(
    out: Annotated[Path | None, Option(help="A new folder. By default, epsilo-demo.")] = None,
) -> None:
    """Run the whole product on generated reports, in about a minute."""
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
    repeats: Annotated[int, Option(help="Runs of each setting.")] = 1,
    registry_column: Annotated[
        str | None, Option(help="The column that names each record's registry.")
    ] = None,
    registries: Annotated[
        int, Option(help="With no such column, how many to split the patients among.")
    ] = 6,
    baselines: Annotated[
        bool, Option(help="Also train without noise: pooled, and at each registry alone.")
    ] = True,
    adapt: Annotated[
        bool, Option("--adapt", help="Also score each registry's adaptation of each model.")
    ] = False,
    seed: Seed = 0,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Train across simulated registries, and map epsilon to accuracy."""
    from ..records.sources import Source
    from ..study.loading import load_study

    study = load_study(study_path)
    training = Source.of(train, mapping=mapping, linkage=linkage)
    try:
        epsilons = None if epsilon is None else [float(value) for value in _split(epsilon)]
    except ValueError:
        raise EpsiloError(f"--epsilon: {epsilon!r} is not a list like 0.5,3,inf.") from None
    with show_progress() as progress:
        from ..simulation.study_sweep import sweep

        results = sweep(
            study,
            replace(training, progress=progress),
            None if test is None else replace(training, paths=(test,), progress=progress),
            epsilons=epsilons,
            noises=None if noise is None else _split(noise.lower()),
            repeats=repeats,
            registry_column=registry_column,
            registries=registries,
            baselines=baselines,
            adapt=adapt,
            out=out,
            seed=seed,
            device=device,
            progress=progress,
        )
    if json:
        return say_json({"report": out / "report.html", "summary": results.summary().to_dicts()})
    _say_results(results, out)


def _split(listed: str) -> list[Any]:
    return [value.strip() for value in listed.split(",") if value.strip()]


def _say_results(results: "Results", folder: Path) -> None:
    say_table(
        ["Noise", "Epsilon", "Accuracy", "Macro-F1", "Coded automatically"],
        (
            [noise, f"{epsilon:g}", *("undefined" if f is None else f"{f:.3f}" for f in figures)]
            for noise, epsilon, _, *figures, _ in results.summary().iter_rows()
        ),
    )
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
    from ..records.writing import require_unused
    from ..simulation.synthetic import write_reports, write_study

    for path in (None if overwrite else out), study:
        if path is not None:
            require_unused(path)
    with show_progress() as progress:
        write_reports(out, patients, registries=registries, seed=seed, progress=progress)
    if study is not None:
        write_study(study)
    say(f"Wrote the reports of {patients:,} patients to {out}")

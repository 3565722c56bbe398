"""The commands that work on one machine's own files."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .output import Device, Json, new_app, say, say_json, say_table, show_progress

if TYPE_CHECKING:
    from ..records.reading import Rejection
    from ..records.summary import Summary

app = new_app()

StudyPath = Annotated[Path, Argument(metavar="STUDY", help="A study file.")]
Records = Annotated[Path, Argument(help="A CSV or Parquet file of reports.")]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model's folder.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")]

_SHOWN = 20


@app.command(epilog="Example: epsilo check study.toml reports.csv")
def check(
    study_path: StudyPath,
    records: Records,
    delta: Annotated[
        float | None, Option(help="The delta of your policy. By default, the study's.")
    ] = None,
    json: Json = False,
) -> None:
    """Show how a file fits a study, and what the study would cost. Nothing leaves this machine."""
    from ..privacy.calibration import plan_study
    from ..privacy.charges import state_cost
    from ..records import summary
    from ..study.loading import load_study

    study = load_study(study_path)
    cost = state_cost(plan_study(study), delta=study.privacy.delta if delta is None else delta)
    found = summary.check(study, records)
    if json:
        return say_json(vars(found) | vars(cost))
    say_summary(found)
    say(f"\n{cost}")


def say_summary(summary: "Summary") -> None:
    say(f"{summary.patients:,} patients, {summary.records:,} records\n")
    say_table(
        ["Task", "Labelled", "Missing", "Codes", "Commonest"],
        (
            [
                task,
                f"{sum(counts.values()):,}",
                f"{summary.missing[task]:,}",
                len(counts),
                ", ".join(f"{code} ({count:,})" for code, count in list(counts.items())[:3]),
            ]
            for task, counts in summary.labels.items()
        ),
    )
    say_rejections(summary.rejected)


def say_rejections(rejected: "list[Rejection]") -> None:
    if rejected:
        say(f"\nValues that are not used: {len(rejected):,}")
        for rejection in rejected[:_SHOWN]:
            say(f"  {rejection}")
        if len(rejected) > _SHOWN:
            say("  and so on; --json lists them all.")


@app.command(
    epilog="Example: epsilo account --sampling-rate 0.01 --noise-multiplier 4 --steps 10000 "
    "--delta 1e-5"
)
def account(
    sampling_rate: Annotated[float, Option(help="Each patient's chance of being in a step.")],
    noise_multiplier: Annotated[float, Option(help="The noise, over the clipping norm.")],
    steps: Annotated[int, Option(help="How many steps.")],
    delta: Annotated[float, Option(help="The delta at which to state epsilon.")] = 1e-7,
    json: Json = False,
) -> None:
    """Work out the epsilon of DP-SGD with Poisson sampling."""
    from ..privacy import accounting
    from ..study.guarantee import format_epsilon

    epsilon = accounting.account(
        sampling_rate=sampling_rate, noise_multiplier=noise_multiplier, steps=steps, delta=delta
    )
    if json:
        return say_json({"epsilon": epsilon, "delta": delta})
    say(f"epsilon = {format_epsilon(epsilon)} at delta = {delta:g}")


@app.command(epilog="Example: epsilo predict model/ new-reports.csv --out coded.csv")
def predict(
    model_path: ModelPath,
    records: Records,
    out: Annotated[Path, Option(help="The CSV or Parquet file to write.")],
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Code each report with a trained model."""
    from ..records.writing import require_unused

    if not overwrite:
        require_unused(out)
    from ..evaluation.prediction import predict_file
    from ..models.saved import load_model

    model = load_model(model_path, device=device)
    with show_progress() as progress:
        count = predict_file(model, records, out, progress=lambda *n: progress("Coding", *n))
    say(f"Wrote the codes of {count:,} records to {out}")


@app.command(epilog="Example: epsilo adapt model/ our-reports.csv --out our-model/")
def adapt(
    model_path: ModelPath,
    records: Records,
    out: Annotated[Path, Option(help="A new folder for the adapted model.")],
    device: Device = "auto",
) -> None:
    """Fit a shared model to your own labelled records. It costs no budget, and must stay here."""
    from ..client import adaptation
    from ..models.saved import load_model
    from ..records.writing import require_unused

    require_unused(out)
    adaptation.adapt(load_model(model_path, device=device), records, device=device).save(out)
    say(f"Wrote {out}. It carries no guarantee, so protect it as you would the records.")

"""The commands that work on one machine's own files."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, overload

from typer import Argument, Option

from .output import Json, new_app, say, say_json, say_table, show_progress

if TYPE_CHECKING:
    from ..records.sources import Source
    from ..records.summary import Summary
    from ..study.pieces import Rejection

app = new_app()

StudyPath = Annotated[Path, Argument(metavar="STUDY", help="A study file.")]
Records = Annotated[
    list[Path], Argument(help="Tables, NAACCR XML or HL7: files, folders or patterns.")
]
MappingPath = Annotated[
    Path | None, Option("--mapping", help="A TOML file that gives your own columns and codes.")
]
Linkage = Annotated[
    Path | None, Option(help="For HL7: a table of each accession's patient_id and labels.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")]

_SHOWN = 20
_CAUSES = {
    "unlinked": "not in the linkage file",
    "no_patient": "with no patient",
    "replaced": "replaced by a later one",
    "filtered": "outside the study's filter",
    "no_text": "with no text",
    "no_values": "with nothing in the study's columns",
}


@overload
def open_source(
    paths: list[Path], mapping: Path | None, linkage: Path | None = None
) -> AbstractContextManager[Source]: ...
@overload
def open_source(
    paths: list[Path] | None, mapping: Path | None, linkage: Path | None = None
) -> AbstractContextManager[Source | None]: ...
@contextmanager
def open_source(
    paths: list[Path] | None, mapping: Path | None, linkage: Path | None = None
) -> Iterator[Source | None]:
    """Yield a source that shows its progress as it is read, or None if there are no paths."""
    from ..records.sources import Source

    source = Source.of(*paths, mapping=mapping, linkage=linkage) if paths else None
    with show_progress() as progress:
        yield source and replace(source, progress=progress)


@app.command(epilog="Example: epsilo check study.toml reports.csv")
def check(
    study_path: StudyPath,
    records: Records,
    mapping: MappingPath = None,
    linkage: Linkage = None,
    delta: Annotated[
        float | None, Option(help="The delta of your policy. By default, the study's.")
    ] = None,
    json: Json = False,
) -> None:
    """Show how files fit a study, and what the study would cost. Nothing leaves this machine."""
    from ..privacy.calibration import plan_study
    from ..privacy.charges import state_cost
    from ..records import summary
    from ..study.loading import load_study

    study = load_study(study_path)
    cost = state_cost(plan_study(study), delta=study.privacy.delta if delta is None else delta)
    with open_source(records, mapping, linkage) as source:
        found = summary.check(study, source)
    if json:
        return say_json(vars(found) | vars(cost))
    say_summary(found)
    say(f"\n{cost}")


def say_summary(summary: Summary) -> None:
    say(f"{summary.patients:,} patients, {summary.records:,} records")
    if summary.left_out:
        causes = ", ".join(f"{n:,} {_CAUSES[cause]}" for cause, n in summary.left_out.items())
        say(f"Read: {summary.patients_read:,} patients, {summary.records_read:,} records")
        say(f"Records left out: {causes}")
    if summary.text_lengths:
        lengths = ", ".join(f"{name} {n:,}" for name, n in summary.text_lengths.items())
        say(f"Characters of text: {lengths}")
    say()
    say_table(
        ["Task", "Labelled", "Missing", "Codes", "Commonest"],
        (
            [
                task,
                f"{summary.labelled[task]:,}",
                f"{summary.missing[task]:,}",
                len(counts),
                ", ".join(f"{code} ({count:,})" for code, count in list(counts.items())[:3]),
            ]
            for task, counts in summary.labels.items()
        ),
    )
    if wanting := {name: own for name, own in summary.inputs.items() if any(own.values())}:
        say()
        say_table(
            ["Input", "Missing", "Outside its bounds"],
            (
                [n, f"{own['missing']:,}", f"{own.get('outside', 0):,}"]
                for n, own in wanting.items()
            ),
        )
    say_unused(summary.rejected, summary.skipped_files)


def say_unused(rejected: list[Rejection], skipped_files: list[str]) -> None:
    unused = {"Values that are not used": rejected, "Files of no known format": skipped_files}
    for title, entries in unused.items():
        if entries:
            say(f"\n{title}: {len(entries):,}")
            for entry in entries[:_SHOWN]:
                say(f"  {entry}")
            if len(entries) > _SHOWN:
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

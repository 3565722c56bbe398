"""The command that tries to refute a study's epsilon."""

from typing import Annotated, Literal

import typer
from typer import Option

from .local import StudyPath
from .output import Json, new_app, say, say_json, say_table, show_progress

app = new_app()


@app.command(epilog="Example: epsilo audit study.toml --json")
def audit(
    study: StudyPath,
    canaries: Annotated[int, Option(help="Invented patients. More give a higher bound.")] = 100_000,
    registries: Annotated[int, Option(help="How many take part.")] = 6,
    fault: Annotated[
        Literal["noise", "clipping"] | None,
        Option(help="Quarter the noise, or clip each record, to see that the audit notices."),
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same result.")] = 0,
    json: Json = False,
) -> None:
    """Try to refute the study's epsilon, with no data. The exit status is 1 if that succeeds."""
    from ..simulation import audit as auditing
    from ..study.guarantee import format_epsilon

    with show_progress() as progress:
        found = auditing.audit(
            study,
            canaries=canaries,
            registries=registries,
            fault=fault,
            seed=seed,
            progress=progress,
        )
    if json:
        say_json(found)
    else:
        say_table(
            ["Observer", "Claimed epsilon", "At least, with 95% confidence"],
            (
                [name, format_epsilon(view.epsilon_claimed), f"{view.epsilon_lower_bound:.3f}"]
                for name, view in found.observers.items()
            ),
        )
        say("\nThe claim is REFUTED." if found.refuted else "\nNot refuted, which is no proof.")
    raise typer.Exit(int(found.refuted))

"""The commands with which a registry's operator decides on studies."""

from textwrap import fill
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from .homes import By, HomePath, StudyName, open_registry, warn_if_idle
from .local import say_summary
from .output import Json, new_app, say, say_json, say_table, warn

if TYPE_CHECKING:
    from ..client.studies import Review

app = new_app()

_ARRIVAL = 60.0  # seconds
_UNPINNED = (
    "The coordinator could have invented the members that are not pinned, and then take away their "
    "noise. Approve it all the same?"
)


@app.command(epilog="Example: epsilo registry studies --home utah")
def studies(home: HomePath, json: Json = False) -> None:
    """List the studies that have been proposed here."""
    from ..client.listing import list_studies

    rows = list_studies(opened := open_registry(home))
    if json:
        return say_json(rows)
    say_table(["Study", "State", "Because"], ([r.name, r.state, r.reason or ""] for r in rows))
    warn_if_idle(opened)


@app.command(epilog="Example: epsilo registry approve tcga-coding --home utah")
def approve(
    study: StudyName,
    home: HomePath,
    yes: Annotated[bool, Option("--yes", help="Do not ask. Every member must be pinned.")] = False,
    wait: Annotated[float, Option(help="Seconds to wait for the study to arrive.")] = _ARRIVAL,
    by: By = None,
) -> None:
    """Show what a study asks and costs, then approve it."""
    from ..client import studies

    opened = open_registry(home)
    case = studies.find_named(opened, study, wait=wait, on_wait=warn)
    if case.state == "approved":
        return say(f"{study} is already approved.")
    review = studies.review(opened, case)
    _say_review(review)
    say("\nYour records, as the study would read them. These figures stay here.")
    say_summary(studies.summarise_records(opened, case))
    question = _UNPINNED if review.unpinned else "Approve it?"
    if not (yes or typer.confirm(f"\n{question}")):
        say("Not approved. It stays pending until you approve or reject it.")
        raise typer.Exit(1)
    studies.approve(opened, case, by=by, accept_unpinned=not yes and bool(review.unpinned))
    say(f"\n{study} is approved. It is charged when every member has approved and it begins.")
    warn_if_idle(opened)


def _say_review(review: Review) -> None:
    from ..console.terms import explain_protection, list_terms
    from ..study.guarantee import format_epsilon

    proposal = review.case.proposal
    say_table(["Study", proposal.name], list_terms(proposal).items())
    say("\n" + "\n\n".join(map(fill, explain_protection(proposal.plan))))
    say()
    say_table(
        ["Member", "Pinned", "Fingerprint"],
        (
            [m.name, "NO" if m.name in review.unpinned else "yes", m.fingerprint]
            for m in proposal.roster
        ),
    )
    say(f"\n{review.cost}\n")
    say_table(
        ["Cohort", "Spent", "After this study", "Limit"],
        (
            [cohort, *map(format_epsilon, (*spent, review.epsilon_limit))]
            for cohort, spent in review.cohorts.items()
        ),
    )


@app.command(epilog="Example: epsilo registry reject tcga-coding --home utah")
def reject(study: StudyName, home: HomePath, by: By = None) -> None:
    """Turn a study down. It then costs nobody anything."""
    _decline(study, home, by, wait=_ARRIVAL)


@app.command(epilog="Example: epsilo registry withdraw tcga-coding --home utah")
def withdraw(study: StudyName, home: HomePath, by: By = None) -> None:
    """Release nothing more for a study. If it has begun, its cost stays on the ledger."""
    _decline(study, home, by, wait=0)


def _decline(study: str, home: HomePath, by: str | None, *, wait: float) -> None:
    from ..client import studies

    opened = open_registry(home)
    case = studies.find_named(opened, study, wait=wait, on_wait=warn)
    say(f"{study} is {studies.decline(opened, case, by=by)}.")

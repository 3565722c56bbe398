"""The commands of the host that aggregates."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .homes import By, HomePath, StudyName, Verify, say_log, warn_if_idle
from .local import StudyPath
from .output import Json, new_app, say, say_json, say_table, show_progress, warn
from .running import Account, Console, ConsoleUrl, LogFormat, Remove, change_account, running

if TYPE_CHECKING:
    from ..server.home import CoordinatorHome

app = new_app("Run the host that aggregates.", example="epsilo coordinator status --home hub")

Registry = Annotated[str, Argument(help="The registry's name.")]


def _open(folder: Path) -> CoordinatorHome:
    from ..server.home import CoordinatorHome

    return CoordinatorHome(folder)


@app.command(epilog="Example: epsilo coordinator init --home hub --address hub.example.org:8443")
def init(
    home: HomePath,
    address: Annotated[str, Option(help="The host and port at which registries will reach it.")],
) -> None:
    """Make the coordinator's home, with its certificate authority."""
    from ..server.home import CoordinatorHome

    CoordinatorHome.establish(home, address)
    say(f"Made {home}. Next: `epsilo coordinator serve` and `epsilo coordinator invite`.")


@app.command(epilog="Example: epsilo coordinator serve --home hub")
def serve(
    home: HomePath,
    listen: Annotated[
        str | None, Option(help="The host and port to bind, if not those of the address.")
    ] = None,
    also: Annotated[
        list[str] | None, Option(help="Another name or IP address of this host. Repeatable.")
    ] = None,
    console: Console = None,
    console_url: ConsoleUrl = None,
    log_format: LogFormat = "text",
) -> None:
    """Accept registries and conduct studies, until stopped. The console is at 127.0.0.1:8480."""
    with running(log_format):
        opened = _open(home)
        from ..console.coordinator import CoordinatorConsole
        from ..console.serving import serving
        from ..server import service

        pulse = service.Pulse()
        with serving(CoordinatorConsole(home, pulse), console, url=console_url):
            service.serve(opened, listen_on=listen, also=also or (), pulse=pulse)


@app.command(epilog="Example: epsilo coordinator password ana --home hub")
def password(account: Account, home: HomePath, remove: Remove = False, by: By = None) -> None:
    """Make an account for the console, or reset its password. A pipe may give the password."""
    change_account(_open(home), account, remove=remove, by=by)


@app.command(epilog="Example: epsilo coordinator invite utah --home hub --out utah.invite")
def invite(
    name: Registry,
    home: HomePath,
    out: Annotated[Path, Option(help="The file to write.")],
    days: Annotated[float, Option(help="How long the invitation lasts.")] = 7,
    by: By = None,
) -> None:
    """Write a one-time invitation for a registry."""
    from ..server import members

    members.invite(_open(home), name, out, days=days, by=by)
    say(f"Wrote {out}. Send it privately: whoever has it can join as {name}, once.")


@app.command(epilog="Example: epsilo coordinator revoke utah --home hub")
def revoke(name: Registry, home: HomePath, by: By = None) -> None:
    """Cut a registry off, and void its certificates and invitations."""
    from ..server import members

    members.revoke(_open(home), name, by=by)
    say(f"{name} is revoked.")


@app.command(epilog="Example: epsilo coordinator submit study.toml --home hub")
def submit(study: StudyPath, home: HomePath, by: By = None) -> None:
    """Propose a study to its registries."""
    opened = _open(home)
    from ..server import members, submission

    proposal = submission.submit(opened, study, by=by)
    say(f"Submitted {proposal.name}. It starts once approved by {', '.join(proposal.members)}.")
    if invited := [own.name for own in members.list_standings(opened) if own.state == "invited"]:
        warn(f"Invited but not joined, and so left out: {', '.join(invited)}.")
    warn_if_idle(opened)


@app.command(epilog="Example: epsilo coordinator wait tcga-coding --home hub --out model/")
def wait(
    study: StudyName,
    home: HomePath,
    out: Annotated[Path | None, Option(help="A new folder to copy the model to.")] = None,
    timeout: Annotated[float | None, Option(help="Seconds after which to stop waiting.")] = None,
) -> None:
    """Wait for a study to finish, and fetch its model."""
    from ..server import studies

    if studies.find_named(opened := _open(home), study).state in studies.OPEN:
        warn_if_idle(opened)
    with show_progress() as progress:
        model = studies.wait(
            opened,
            study,
            out,
            timeout=timeout,
            progress=lambda status: progress(str(status), status.round, status.rounds),
        )
    say(f"{study} has finished. Its model is in {model}")


@app.command(epilog="Example: epsilo coordinator cancel tcga-coding --home hub")
def cancel(study: StudyName, home: HomePath, by: By = None) -> None:
    """Stop a study. If it has begun, its cost stays on the registries' ledgers."""
    from ..server import studies

    studies.cancel(_open(home), study, by=by)
    say(f"{study} is cancelled.")


@app.command(epilog="Example: epsilo coordinator status --home hub")
def status(home: HomePath, json: Json = False) -> None:
    """Show who is connected, and whom each study waits for."""
    from ..server.members import list_standings
    from ..server.studies import list_studies

    opened = _open(home)
    standings, studies = list_standings(opened), list_studies(opened)
    if json:
        return say_json({"registries": standings, "studies": studies})
    say_table(["Registry", "State"], ([member.name, member.state] for member in standings))
    say()
    say_table(["Study", "State"], ([study.name, study] for study in studies))
    warn_if_idle(opened)


@app.command(epilog="Example: epsilo coordinator log --home hub --verify")
def log(
    home: HomePath,
    verify: Verify = False,
    replies: Annotated[bool, Option("--replies", help="Also list each round's replies.")] = False,
    json: Json = False,
) -> None:
    """Verify and show the signed log."""
    say_log(_open(home), verify=verify, json=json, without="" if replies else "reply")

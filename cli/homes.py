"""What the coordinator's and the registry's commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from .output import say, say_json, say_table, warn

if TYPE_CHECKING:
    from ..client.home import RegistryHome
    from ..protocol.home import Home

HomePath = Annotated[Path, Option("--home", envvar="EPSILO_HOME", help="The home folder.")]
By = Annotated[str | None, Option(help="Who decides, for the log. By default, your login.")]
StudyName = Annotated[str, Argument(metavar="STUDY", help="The study's name.")]
Verify = Annotated[bool, Option("--verify", help="Only say whether the log is intact.")]


def say_log(home: Home, *, verify: bool, json: bool, without: str = "") -> None:
    intact = home.log.attest() if verify else None
    entries = [] if intact else home.log.verify()
    if json:
        return say_json({"verified": True, "head": home.log.head()[1], "entries": entries})
    if intact is None:
        from ..protocol.log import Intact

        intact = Intact(len(entries), home.log.head()[1])
        say_table(
            ["Entry", "Time", "Event", "Details"],
            (
                [e.sequence, e.time, e.event, ", ".join(f"{k}: {v}" for k, v in e.gist.items())]
                for e in entries
                if e.event != without
            ),
        )
    say(str(intact))


def warn_if_idle(home: Home) -> None:
    if not home.is_served():
        service = "registry run" if home.KIND == "registry" else "coordinator serve"
        warn(f"`epsilo {service}` is not running on {home.folder}, and no study moves without it.")


def open_registry(folder: Path) -> RegistryHome:
    from ..client.home import RegistryHome

    return RegistryHome(folder)


def given(**options: Any) -> dict[str, Any]:
    """Return the options that the user has set."""
    return {name: value for name, value in options.items() if value is not None}

"""What the coordinator's and the registry's commands share."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .output import say, say_json, say_table

if TYPE_CHECKING:
    from ..protocol.home import Home

HomePath = Annotated[Path, Option("--home", envvar="EPSILO_HOME", help="The home folder.")]
By = Annotated[str | None, Option(help="Who decides, for the log. By default, your login.")]
StudyName = Annotated[str, Argument(metavar="STUDY", help="The study's name.")]
Verify = Annotated[bool, Option("--verify", help="Only say whether the log is intact.")]

_SHOWN = ("study", "registry", "by", "statistic", "round", "number", "reason", "detail")


def exit_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))


def say_log(home: "Home", *, verify: bool, json: bool) -> None:
    entries = home.log.verify()
    head = home.log.head()[1]
    if json:
        return say_json({"verified": True, "head": head, "entries": [] if verify else entries})
    if not verify:
        say_table(
            ["Entry", "Time", "Event", "Details"],
            (
                [
                    entry.sequence,
                    entry.time,
                    entry.event,
                    ", ".join(
                        f"{key}: {value}"
                        for key in _SHOWN
                        if (value := entry.details.get(key)) not in (None, "")
                    ),
                ]
                for entry in entries
            ),
        )
    say(f"The log is intact: {len(entries):,} signed entries, ending in {head}.")

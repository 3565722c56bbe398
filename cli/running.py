"""What `coordinator serve` and `registry run` share: options, signals and console accounts."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from .json_logs import logging_json
from .output import log_handler, say

if TYPE_CHECKING:
    from ..protocol.home import Home

Console = Annotated[
    str | None,
    Option(envvar="EPSILO_CONSOLE", metavar="HOST:PORT|off", help="Where to serve the console."),
]
ConsoleUrl = Annotated[
    str | None,
    Option(envvar="EPSILO_CONSOLE_URL", help="The https:// address of a proxy before the console."),
]
LogFormat = Annotated[
    Literal["text", "json"], Option(envvar="EPSILO_LOG_FORMAT", help="Of standard error.")
]
Account = Annotated[str, Argument(help="The person's name, as the signed log will give it.")]
Remove = Annotated[bool, Option("--remove", help="Remove the account instead.")]


@contextmanager
def running(log_format: str) -> Iterator[None]:
    """Log as asked, and end cleanly on SIGTERM."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    logging.getLogger("epsilo").handlers = [log_handler(dated=True)]
    with logging_json() if log_format == "json" else nullcontext():
        yield


def change_account(home: Home, name: str, *, remove: bool, by: str | None) -> None:
    from ..console import accounts

    if remove:
        accounts.remove_account(home, name, by=by)
        return say(f"{name} is signed out, and can no longer sign in.")
    if sys.stdin.isatty():
        password = typer.prompt("New password", hide_input=True, confirmation_prompt=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    accounts.set_password(home, name, password, by=by)
    say(f"{name} can sign in to the console with this password.")

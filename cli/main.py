"""The `epsilo` command."""

import atexit
import gc
import io
import logging
import sys
from typing import Annotated

import typer

from ..study.errors import EpsiloError
from . import audit, backups, coordinator, doctor, local, quality, registry, service, simulation
from .output import log_handler, new_app, warn

app = new_app(
    "Train one model across cancer registries, with differential privacy for every patient.",
    example="epsilo demo",
)
registry.app.add_typer(service.registry)
registry.app.add_typer(doctor.app)
registry.app.add_typer(backups.registry_app)
coordinator.app.add_typer(backups.coordinator_app)
app.add_typer(simulation.app)
app.add_typer(audit.app)
app.add_typer(local.app)
app.add_typer(service.app)
app.add_typer(quality.app)
app.add_typer(coordinator.app, name="coordinator")
app.add_typer(registry.app, name="registry")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("epsilo"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe cannot hold every letter
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("epsilo")
    logger.handlers, logger.propagate = [log_handler()], False
    logger.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="epsilo")
    except EpsiloError as error:
        warn(str(error))
        sys.exit(2)


def start() -> None:
    """Be the process. Collecting among the libraries' objects would add a second to each run."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    main()

"""The command that checks a registry's host."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from .homes import HomePath
from .output import Device, Json, new_app, say_json, say_table
from .registry import Address, Proxy

app = new_app()


@app.command(epilog="Example: epsilo registry doctor --home utah")
def doctor(
    home: HomePath,
    invitation: Annotated[
        Path | None,
        Option(envvar="EPSILO_INVITATION", help="Before joining, try this. It is not used up."),
    ] = None,
    address: Address = None,
    proxy: Proxy = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Check the network, certificate, clock, GPU, disk and data. Exit with 1 if any fails."""
    from ..client.doctor import examine
    from ..client.enrolment import Route

    findings = examine(home, invitation=invitation, route=Route(address, proxy), device=device)
    if json:
        say_json(findings)
    else:
        say_table(["Check", "State", "Finding"], (vars(own).values() for own in findings))
    if any(finding.state == "failed" for finding in findings):
        raise Exit(1)

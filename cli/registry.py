"""The commands that set a registry up and keep it running."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..study.errors import EpsiloError
from . import decisions, holdings
from .homes import By, HomePath, Verify, given, open_registry, say_log
from .output import Device, Json, new_app, say, say_json, say_table, warn
from .running import Account, Console, ConsoleUrl, LogFormat, Remove, change_account, running

app = new_app("Run a registry's side.", example="epsilo registry budget --home utah")
app.add_typer(holdings.app)
app.add_typer(decisions.app)

MaxEpsilon = Annotated[
    float | None, Option(help="The most that any patient may spend, over all studies for ever.")
]
Delta = Annotated[float | None, Option(help="The delta of that limit. At first, 1e-7.")]
Address = Annotated[str | None, Option(help="The coordinator's, if not the invitation's.")]
Proxy = Annotated[
    str | None, Option(envvar="EPSILO_PROXY", help="An HTTP proxy, like http://proxy:3128.")
]


@app.command(epilog="Example: epsilo registry join utah.invite --home utah --max-epsilon 8")
def join(
    invitation: Annotated[Path, Argument(help="The file that the coordinator sent.")],
    home: HomePath,
    max_epsilon: MaxEpsilon = None,
    delta: Delta = None,
    address: Address = None,
    proxy: Proxy = None,
) -> None:
    """Make this registry's home and keys, and enrol. Joining again keeps the ledger."""
    from ..client import enrolment

    limits = given(max_epsilon=max_epsilon, delta=delta)
    joined = enrolment.join(invitation, home, route=enrolment.Route(address, proxy), **limits)
    say(f"Joined as {joined['name']}. Next, `epsilo registry add` your records.")
    say("Send your `fingerprint` to the other registries, `trust` theirs, and then `run`.")


@app.command(epilog="Example: epsilo registry init utah --home utah --max-epsilon 8")
def init(
    name: Annotated[str, Argument(help="This registry's name.")],
    home: HomePath,
    max_epsilon: MaxEpsilon = None,
    delta: Delta = None,
) -> None:
    """Make a home with no invitation. That suits Flower's own SuperNode."""
    from ..client import enrolment

    enrolment.establish(home, name, **given(max_epsilon=max_epsilon, delta=delta))
    say(f"Made {home}.")


@app.command(epilog="Example: epsilo registry fingerprint --home utah")
def fingerprint(home: HomePath) -> None:
    """Print this registry's fingerprint. Send it to the peers, but not through the coordinator."""
    say(open_registry(home).identity.member.fingerprint)


@app.command(epilog="Example: epsilo registry trust FINGERPRINT FINGERPRINT --home utah")
def trust(
    home: HomePath,
    fingerprints: Annotated[
        list[str] | None,
        Argument(help="As their own operators gave them. With none, list the pins."),
    ] = None,
    remove: Annotated[bool, Option("--remove", help="Unpin them instead.")] = False,
    by: By = None,
) -> None:
    """Pin other registries. Then the coordinator cannot invent members."""
    opened = open_registry(home)
    if fingerprints:
        opened.trust(fingerprints, remove=remove, by=by)
    peers = sorted(opened.pins - {opened.identity.member.fingerprint})
    say("\n".join([f"Peers pinned: {len(peers)}.", *peers]))


@app.command(epilog="Example: epsilo registry run --home utah")
def run(
    home: HomePath,
    address: Address = None,
    proxy: Proxy = None,
    device: Device = "auto",
    invitation: Annotated[
        Path | None,
        Option(envvar="EPSILO_INVITATION", help="Join with this first, unless already joined."),
    ] = None,
    max_epsilon: Annotated[
        float | None,
        Option(envvar="EPSILO_MAX_EPSILON", help="The limit to join with. Ignored once joined."),
    ] = None,
    delta: Annotated[
        float | None,
        Option(envvar="EPSILO_DELTA", help="Its delta, by default 1e-7. Ignored once joined."),
    ] = None,
    console: Console = None,
    console_url: ConsoleUrl = None,
    log_format: LogFormat = "text",
) -> None:
    """Take part in approved studies, until stopped. The console is at 127.0.0.1:8481."""
    with running(log_format):
        from ..client import service
        from ..client.enrolment import Route
        from ..console.registry import RegistryConsole
        from ..console.serving import serving

        limits = given(max_epsilon=max_epsilon, delta=delta)
        opened = service.prepare(home, invitation, **limits) if invitation else open_registry(home)
        route, link = Route(address, proxy), service.Link()
        with serving(RegistryConsole(home, link), console, url=console_url):
            service.run(opened, invitation=invitation, route=route, device=device, link=link)


@app.command(epilog="Example: epsilo registry password ana --home utah")
def password(account: Account, home: HomePath, remove: Remove = False, by: By = None) -> None:
    """Make an account for the console, or reset its password. A pipe may give the password."""
    change_account(open_registry(home), account, remove=remove, by=by)


@app.command(epilog="Example: epsilo registry renew --home utah")
def renew(home: HomePath, address: Address = None, proxy: Proxy = None) -> None:
    """Get a new certificate now. `run` does so by itself, well before it expires."""
    from ..client import enrolment

    enrolment.renew(open_registry(home), enrolment.Route(address, proxy))
    say("The certificate is renewed.")


@app.command(epilog="Example: epsilo registry policy --home utah --auto-approve 1")
def policy(
    home: HomePath,
    max_epsilon: MaxEpsilon = None,
    delta: Delta = None,
    colluders: Annotated[
        int | None, Option(help="How many colluding registries shared noise must withstand.")
    ] = None,
    trust_coordinator: Annotated[
        bool | None, Option(help="Allow central noise, which shows the coordinator exact sums.")
    ] = None,
    auto_approve: Annotated[
        float | None, Option(help="Approve studies among pinned peers up to this charge; 0 is off.")
    ] = None,
    plugins: Annotated[
        str | None, Option(help="The installed plug-ins that studies may name, like a,b; or ''.")
    ] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Show the policy, or change it."""
    opened = open_registry(home)
    changes = given(
        max_epsilon=max_epsilon,
        delta=delta,
        colluders=colluders,
        trusts_coordinator=trust_coordinator,
        auto_approve=auto_approve,
        plugins=None if plugins is None else [n.strip() for n in plugins.split(",") if n.strip()],
    )
    current = opened.set_policy(by=by, **changes) if changes else opened.policy
    if json:
        return say_json(current)
    say_table(["Setting", "Value"], current)


@app.command(epilog="Example: epsilo registry budget --home utah")
def budget(home: HomePath, json: Json = False) -> None:
    """Show what each cohort has spent."""
    from ..client import witness
    from ..study.guarantee import format_epsilon

    budget = (opened := open_registry(home)).budget()
    try:
        witness.check(opened)
    except EpsiloError as error:  # the figures may then be too low
        warn(str(error))
    if json:
        return say_json(budget)
    say(f"The limit is epsilon {budget.epsilon_limit:g} at delta {budget.delta:g}.\n")
    say_table(["Cohort", "Spent"], ([c, format_epsilon(e)] for c, e in budget.cohorts.items()))


@app.command(epilog="Example: epsilo registry log --home utah --verify")
def log(home: HomePath, verify: Verify = False, json: Json = False) -> None:
    """Verify and show the signed log."""
    say_log(open_registry(home), verify=verify, json=json)

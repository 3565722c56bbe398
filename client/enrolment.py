"""Gets and renews a registry's certificate. Its keys are made here and never leave."""

from dataclasses import dataclass
from pathlib import Path

from ..privacy.policy import Policy
from ..protocol import dialler
from ..protocol.certificates import (
    Address,
    Application,
    Credentials,
    RegistryName,
    new_key,
    request_certificate,
)
from ..protocol.home import write_private
from ..study.errors import EpsiloError
from ..study.frozen import Frozen
from ..study.validation import validate
from . import witness
from .home import RegistryHome

CREDENTIALS = "credentials.json"


class _Given(Frozen):
    name: RegistryName = "unused"
    address: Address | None = None


@dataclass(frozen=True)
class Route:
    """Another way to the coordinator than the invitation's address, directly."""

    address: str | None = None
    proxy: str | None = None

    def __post_init__(self) -> None:
        validate(_Given, {"address": self.address})
        if self.proxy is not None and not self.proxy.startswith("http://"):
            raise EpsiloError("proxy: Give it like http://proxy.example.org:3128.")

    def apply(self, credentials: Credentials) -> Credentials:
        return credentials.model_copy(update={"address": self.address or credentials.address})


DIRECT = Route()


def establish(folder: str | Path, name: str, **policy: object) -> RegistryHome:
    """Make a registry's home with this policy, or change the policy of one that exists."""
    folder, name = Path(folder), validate(_Given, {"name": name}).name
    if not RegistryHome.exists(folder):
        if "max_epsilon" not in policy:
            raise EpsiloError(
                "A new registry needs a limit: the most that any patient may spend, over all "
                "studies for ever. Give --max-epsilon, such as 8."
            )
        home = RegistryHome.establish(folder, name, validate(Policy, policy))
    else:
        home = _open_as(folder, name)
        if policy:
            home.set_policy(by=None, **policy)
    witness.appoint_first(home)
    return home


def _open_as(folder: Path, name: str) -> RegistryHome:
    """A home that has never taken part may be renamed, since it may have had a wrong invitation."""
    if (home := RegistryHome(folder))["name"] == name:
        return home
    if has_joined(home) or home.database.first("SELECT 1 FROM studies"):
        raise EpsiloError(
            f"{folder} is the home of {home['name']!r}, not of {name!r}. Check the invitation, or "
            "give another --home."
        )
    with home.database.transaction():
        home["name"] = name
        home.log.append("renamed", registry=name)
    return RegistryHome(folder)


def has_joined(home: RegistryHome) -> bool:
    return (home.folder / CREDENTIALS).exists()


def join(
    invitation: str | Path, folder: str | Path, *, route: Route = DIRECT, **policy: object
) -> RegistryHome:
    """Enrol with a coordinator. Joining again keeps the identity, the records and the ledger."""
    credentials = Credentials.read(Path(invitation))
    home = establish(folder, credentials.name, **policy)
    _obtain(home, route.apply(credentials), route)
    return home


def read_credentials(home: RegistryHome, route: Route = DIRECT) -> Credentials:
    if not has_joined(home):
        raise EpsiloError(f"{home.folder}: This has not joined yet. Run `epsilo registry join`.")
    return route.apply(Credentials.read(home.folder / CREDENTIALS))


def renew(home: RegistryHome, route: Route = DIRECT) -> None:
    """Get a new key and certificate. A live connection goes on, and the next one uses these."""
    _obtain(home, read_credentials(home), route)


def _obtain(home: RegistryHome, current: Credentials, route: Route) -> None:
    request = request_certificate(key := new_key())
    application = Application(
        member=home.identity.member, request=request, proof=home.identity.sign("enrol", request)
    )
    certificate = dialler.enrol(route.apply(current), application, proxy=route.proxy)
    renewed = current.model_copy(update={"certificate": certificate, "key": key})
    write_private(home.folder / CREDENTIALS, renewed.model_dump_json().encode())
    home.log.append("certified", coordinator=current.address)

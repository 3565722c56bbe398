"""Under which names the console answers, and from which pages it takes a form.

The console speaks plain HTTP. So wherever it is bound, its pages answer only to a browser that
knows it as this machine, which a tunnel or a published port does too, or through one HTTPS proxy.
That also defeats DNS rebinding, in which another name is pointed at this address.
"""

import ipaddress
import re
from dataclasses import dataclass

from ..study.errors import EpsiloError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")


@dataclass(frozen=True)
class Origins:
    proxy: str | None = None
    """Like `https://console.example.org`."""

    @classmethod
    def behind(cls, url: str | None) -> Origins:
        if url is None:
            return cls()
        scheme, _, host = url.lower().removesuffix("/").partition("://")
        if scheme != "https" or not _HOST.fullmatch(host):
            raise EpsiloError(
                "console-url: Give an HTTPS address with no path, like https://console.example.org."
            )
        return cls(f"https://{host.removesuffix(':443')}")

    def serves_pages(self, host: str) -> bool:
        return _is_loopback(_name(host)) or f"https://{host.lower()}" == self.proxy

    def serves_metrics(self, host: str) -> bool:
        """A scraper may also use an address or a one-word name. No stranger can rebind those."""
        name = _name(host)
        return self.serves_pages(host) or bool(_address(name) or (name and "." not in name))

    def takes_form(self, host: str, origin: str | None) -> bool:
        own = f"http://{host.lower()}" if _is_loopback(_name(host)) else None
        return origin is not None and origin in (own, self.proxy)


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)


def _name(host: str) -> str:
    match = _HOST.fullmatch(host.lower())
    return match[1] or match[2] if match else ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None

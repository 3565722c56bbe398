"""Serves a console from a thread, beside the service that it shows."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from ..protocol.certificates import host_of
from ..server.home import Endpoint
from ..study.errors import EpsiloError
from .accounts import list_accounts
from .app import build_app
from .origins import Origins
from .pages import Side

_logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_FAREWELL = 2  # seconds for requests that are under way


@contextmanager
def serving(side: Side, address: str | None = None, *, url: str | None = None) -> Iterator[str]:
    """Serve at `HOST:PORT`, by default on loopback, or not if it is `off`. Yield where.

    `url` is that of an HTTPS proxy through which browsers come.
    """
    if address == "off":
        yield address
        return
    origins = Origins.behind(url)
    config = uvicorn.Config(
        build_app(side, origins),
        loop="asyncio",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_FAREWELL,
    )
    server = uvicorn.Server(config)
    with _bind_default(side.PORT) if address is None else _bind(address) as bound:
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms
        host, port = bound.getsockname()[:2]
        where = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        _announce(side, where, origins)
        (thread := threading.Thread(target=server.run, args=([bound],), daemon=True)).start()
        try:
            yield where
        finally:
            server.should_exit = True
            thread.join(2 * _FAREWELL)


def _bind_default(port: int) -> socket.socket:
    with suppress(OSError):
        return socket.create_server((_LOOPBACK, port))
    _logger.info(f"Port {port} is taken, so the console takes a free one.")
    return socket.create_server((_LOOPBACK, 0))


def _bind(address: str) -> socket.socket:
    try:
        Endpoint(address=address)
    except ValueError:
        raise EpsiloError("console: Give a host and a port, like 127.0.0.1:8480, or off.") from None
    host, port = host_of(address), int(address.rpartition(":")[2])
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError, UnicodeError, TypeError:
        raise EpsiloError(
            f"Cannot serve the console on {address}. Free the port, or give --console another "
            "address of this machine, or off."
        ) from None


def _announce(side: Side, where: str, origins: Origins) -> None:
    text = f"The console is at {where}"
    if origins.proxy:
        text += f", behind {origins.proxy}"
    elif not origins.serves_pages(where.removeprefix("http://")):
        text += (
            ". Without --console-url its pages open only as localhost, through a tunnel or a "
            "published port; /health and /metrics answer to the network"
        )
    if not list_accounts(side.home):
        text += f". To sign in, first run `epsilo {side.ROLE} password NAME`"
    _logger.info(f"{text}.", extra={"event": "console"})

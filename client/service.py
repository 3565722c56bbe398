"""Keeps a registry connected to its coordinator, and its certificate fresh."""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..protocol import dialler
from ..protocol.certificates import Credentials
from ..study.errors import EpsiloError
from .app import build_app
from .enrolment import (
    DIRECT,
    Route,
    establish,
    has_joined,
    join,
    read_credentials,
    renew,
)
from .home import RegistryHome
from .registry import DurableRegistry

_logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0  # seconds
_RENEWAL_CHECK = 3600


@dataclass
class Link:
    """How the service is doing, for another thread to see."""

    is_working: bool = False
    """It has joined, and is connected or dialling."""
    connected: bool = False
    trouble: str = ""
    """Why the coordinator cannot be reached."""
    fault: tuple[float, str] | None = None
    """When a request last failed, and why. The text may quote a record."""


def prepare(folder: Path, invitation: Path, **policy: object) -> RegistryHome:
    """Return a home for `run`. If it has joined, the invitation and `policy` are ignored."""
    if RegistryHome.exists(folder) and has_joined(home := RegistryHome(folder)):
        return home
    return establish(folder, Credentials.read(invitation).name, **policy)


def run(
    home: RegistryHome,
    *,
    invitation: Path | None = None,
    route: Route = DIRECT,
    device: str = "auto",
    stopping: threading.Event | None = None,
    link: Link | None = None,
) -> None:
    """Answer the coordinator, and reconnect unless `stopping` is set. Join first, if need be.

    Raises if the coordinator turns this registry away for good.
    """
    stopping, link = stopping or threading.Event(), link or Link()
    registry = DurableRegistry(home, device)

    def on_fault(error: Exception) -> None:
        link.fault = time.time(), str(error) or type(error).__name__
        _logger.error(
            "A request failed, and nothing was sent.",
            exc_info=None if isinstance(error, EpsiloError) else error,
            extra={"event": "fault", "error": error, "local": str(error)},
        )

    def on_welcome() -> None:
        link.connected, link.trouble = True, ""
        message = f"Connected to the coordinator as {home['name']}."
        _logger.info(message, extra={"event": "connected"})

    def attend() -> None:
        credentials = read_credentials(home, route)
        dialler.attend(credentials, app, proxy=route.proxy, on_welcome=on_welcome)

    app = build_app(lambda context: registry, on_fault)
    with home.occupied():
        if invitation is not None and not has_joined(home):
            _persist(lambda: join(invitation, home.folder, route=route), link, stopping)
        if not stopping.is_set():
            read_credentials(home)  # so that a lack of them is told once
        threading.Thread(target=_keep_renewing, args=(home, route, stopping), daemon=True).start()
        link.is_working = True
        try:
            _persist(attend, link, stopping)
        finally:
            link.is_working = link.connected = False


def _persist(call: Callable[[], object], link: Link, stopping: threading.Event) -> None:
    """Call the coordinator again whenever it cannot be reached, until the call returns."""
    pause = _FIRST_PAUSE
    while not stopping.is_set():
        try:
            call()
            return
        except dialler.Unreachable as error:
            if link.connected:
                pause, link.connected = _FIRST_PAUSE, False
            if link.trouble != str(error):
                link.trouble = str(error)
                message = f"{error} Waiting for it, and trying again."
                _logger.warning(message, extra={"event": "unreachable"})
        stopping.wait(pause * random.uniform(0.5, 1))
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _keep_renewing(home: RegistryHome, route: Route, stopping: threading.Event) -> None:
    while not stopping.is_set():
        try:
            if read_credentials(home).is_due_for_renewal:
                renew(home, route)
                _logger.info("The certificate is renewed.")
        except EpsiloError as error:
            _logger.warning(f"The certificate was not renewed. {error}")
        stopping.wait(_RENEWAL_CHECK)

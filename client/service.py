"""Keeps a registry connected to its coordinator, and its certificate fresh."""

import logging
import random
import threading

from ..protocol import dialler
from ..study.errors import EpsiloError
from .app import build_app
from .enrolment import DIRECT, Route, read_credentials, renew
from .home import RegistryHome
from .registry import DurableRegistry

_logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0  # seconds
_RENEWAL_CHECK = 3600


def run(
    home: RegistryHome,
    *,
    route: Route = DIRECT,
    device: str = "auto",
    stopping: threading.Event | None = None,
) -> None:
    """Answer the coordinator, and reconnect unless `stopping` is set.

    Raises if the coordinator turns this registry away for good.
    """
    stopping = stopping or threading.Event()
    registry = DurableRegistry(home, device)
    app = build_app(lambda context: registry)
    pause, trouble = _FIRST_PAUSE, ""

    def on_welcome() -> None:
        nonlocal pause, trouble
        pause, trouble = _FIRST_PAUSE, ""
        _logger.info(f"Connected to the coordinator as {home['name']}.")

    with home.occupied():
        threading.Thread(target=_keep_renewing, args=(home, route, stopping), daemon=True).start()
        while not stopping.is_set():
            try:
                credentials = read_credentials(home, route)
                dialler.attend(credentials, app, proxy=route.proxy, on_welcome=on_welcome)
            except dialler.Unreachable as error:
                if trouble != (trouble := str(error)):
                    _logger.warning(f"{trouble} Waiting for it, and trying again.")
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

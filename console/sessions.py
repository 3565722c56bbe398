"""Who is signed in. Sessions are kept in memory, so a restart ends them all."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..protocol.home import Home
from ..protocol.identity import digest
from ..study.errors import EpsiloError
from .accounts import is_password, list_accounts

_logger = logging.getLogger(__name__)

IDLE, LIFE = 3600, 12 * 3600  # seconds
FAILURES_A_NAME, FAILURES_IN_ALL, FAILURES_COUNT_FOR = 5, 100, 300


class Throttled(EpsiloError):
    pass


@dataclass
class Session:
    account: str
    hashed: str
    """The password's hash at sign-in. The session ends when that changes."""
    began: float
    used: float
    form_token: str = field(default_factory=secrets.token_urlsafe)
    notice: tuple[str, str] | None = None
    """The tone and the text of a message for the next page."""


class Sessions:
    def __init__(self, home: Home, clock: Callable[[], float] = time.time) -> None:
        self._home, self._clock = home, clock
        self._open: dict[str, Session] = {}
        self._failures: list[tuple[float, tuple[str, str | None]]] = []
        self._one_at_a_time = threading.Lock()

    def sign_in(self, account: str, password: str) -> str:
        """Return a new session's secret, for its cookie."""
        with self._one_at_a_time:
            now, hashed = self._clock(), list_accounts(self._home).get(account)
            self._failures = [f for f in self._failures if now - f[0] < FAILURES_COUNT_FOR]
            target = account, hashed  # so that a new password lifts the pause
            failures = sum(tried == target for _, tried in self._failures)
            if failures >= FAILURES_A_NAME or len(self._failures) >= FAILURES_IN_ALL:
                raise Throttled(
                    f"Too many failed attempts. Try again in {FAILURES_COUNT_FOR // 60} minutes."
                )
            if not is_password(password, hashed) or hashed is None:
                self._failures.append((now, target))
                # What was typed as a name may be a password.
                who = account if hashed else "an unknown name"
                _logger.warning(f"A sign-in as {who} failed.", extra={"event": "sign-in failed"})
                raise EpsiloError("The name or the password is wrong.")
            for key, session in list(self._open.items()):
                if self._has_lapsed(session):
                    self._open.pop(key, None)
            secret = secrets.token_urlsafe()
            self._open[_key(secret)] = Session(account, hashed, now, now)
        _logger.info(f"{account} signed in.", extra={"event": "signed in", "account": account})
        return secret

    def find(self, secret: str) -> Session | None:
        session = self._open.get(_key(secret))
        if session is None or self._has_lapsed(session):
            return None
        return session if list_accounts(self._home).get(session.account) == session.hashed else None

    def keep_alive(self, session: Session) -> None:
        session.used = self._clock()

    def sign_out(self, secret: str) -> None:
        self._open.pop(_key(secret), None)

    def _has_lapsed(self, session: Session) -> bool:
        return self._clock() > min(session.used + IDLE, session.began + LIFE)


def _key(secret: str) -> str:
    """The time that a look-up takes then says nothing of any secret."""
    return digest(secret.encode(errors="replace"))

"""A service's output as JSON lines. They are made to be shipped, so none may quote a record.

An exception's text could, as could a message from code that handles records. Of those, only the
type and the place in the code are given.
"""

import json
import logging
import os
import sqlite3
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from ..study.errors import EpsiloError

_logger = logging.getLogger(__name__)

_FIELDS = ("event", "registry", "account")
_QUOTED = tuple(f"epsilo.{own}." for own in ("cli", "client", "console", "protocol", "server"))
_UNSPOKEN = (
    "epsilo.models.",
    "epsilo.privacy.",
    "py.warnings",
)  # their very number could count records
_WITHHELD = "This message is withheld, since it could quote a record. The text format shows it."


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "place": f"{record.filename}:{record.lineno}",
            "message": record.getMessage() if record.name.startswith(_QUOTED) else _WITHHELD,
        }
        line |= {key: getattr(record, key) for key in _FIELDS if hasattr(record, key)}
        if error := getattr(record, "error", record.exc_info and record.exc_info[1]):
            line["error"] = _describe(error)
        return json.dumps(line)


def _describe(error: BaseException) -> dict[str, object]:
    frames = traceback.extract_tb(error.__traceback__)
    described: dict[str, object] = {
        "type": type(error).__name__,
        "trace": [f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in frames],
    }
    for cause in error.__context__, error:
        if isinstance(cause, OSError) and cause.errno:
            described["cause"] = os.strerror(cause.errno)
        elif isinstance(cause, sqlite3.Error):
            described["cause"] = getattr(cause, "sqlite_errorname", None)
    return described


@contextmanager
def logging_json() -> Iterator[None]:
    """Write all logs as JSON: ours, the libraries', and whatever error ends the service."""
    (handler := logging.StreamHandler()).setFormatter(JsonFormatter())
    handler.addFilter(lambda record: not record.name.startswith(_UNSPOKEN))
    for name in "epsilo", None:
        logging.getLogger(name).handlers = [handler]
    logging.captureWarnings(True)
    try:
        yield
    except EpsiloError as error:  # about the set-up or the link: a request's faults end nothing
        _logger.critical(str(error), extra={"event": "stopped"})
        sys.exit(2)
    except Exception:
        _logger.critical("A fault stopped the service.", exc_info=True, extra={"event": "stopped"})
        sys.exit(1)

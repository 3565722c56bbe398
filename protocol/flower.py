"""Flower and gRPC, imported with their settings. Flower's non-public names are used only here."""

import os

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we explain its errors ourselves
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # the other also asks for SRV and TXT records

import logging
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import grpc
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp, strategy
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "Array",
    "ArrayRecord",
    "BareGrid",
    "ClientApp",
    "ConfigRecord",
    "Context",
    "Error",
    "Grid",
    "Message",
    "MetricRecord",
    "RecordDict",
    "ServerApp",
    "grpc",
    "new_context",
    "quietly",
    "stamp",
    "strategy",
]

_RUN = 1


def new_context(node: int = 0) -> Context:
    """Return what Flower's own runtime would hand to an app."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN, 1, 1
    return Context(run_id=_RUN, node_id=node, node_config={}, state=RecordDict(), run_config={})


class BareGrid(Grid):
    """What every `Grid` needs outside Flower's runtime. A subclass moves the messages."""

    def __init__(self) -> None:
        new_context()
        self._run = Run.create_empty(_RUN)

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @abstractmethod
    def take_replies(self, message_ids: Iterable[str]) -> Iterable[Message]: ...

    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> Iterable[Message]:
        if (awaited := reply_to_message_ids if message_ids is None else message_ids) is None:
            raise ValueError("Name the messages whose replies are wanted")
        return self.take_replies(awaited)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        awaited, replies, start = set(self.push_messages(messages)), [], time.monotonic()
        while awaited and (timeout is None or time.monotonic() - start < timeout):
            replies += self.pull_messages(awaited)
            awaited -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies


@contextmanager
def quietly() -> Iterator[None]:
    """Flower's strategies log every step of every round."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def stamp(message: Message) -> str:
    """Give a message the identifier that its reply will quote."""
    identifier = message.metadata.__dict__["_message_id"] = secrets.token_hex(16)
    return identifier

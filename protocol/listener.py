"""The coordinator's end of the link: mutual TLS, and three calls. None administers anything."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from cryptography import x509

from ..study.errors import EpsiloError
from ..study.fields import MAX_REGISTRIES
from .certificates import Application, Authority, Denied, new_key
from .flower import Message, grpc
from .frames import (
    MAX_COUNTS,
    MAX_REPLY_BODY,
    OPTIONS,
    SERVICE,
    VERSION,
    VERSION_KEY,
    Malformed,
    read_message,
    write_message,
)
from .messages import unpack_raw
from .switchboard import Switchboard

MAX_CALLS_A_MINUTE = 120
"""For each certificate."""

_MAX_CALLS_AT_ONCE = 2 * MAX_REGISTRIES
_APPLICATION_WAIT = 10  # seconds


class Doorkeeper(Protocol):
    """Each method may raise `Denied`."""

    def check(self, certificate: x509.Certificate) -> None:
        """Pass a certificate or an invitation that is known and not revoked."""

    def identify(self, certificate: x509.Certificate) -> int:
        """Return the node of an enrolled registry."""
        ...

    def enrol(self, certificate: x509.Certificate, application: Application) -> str:
        """Return a new certificate."""
        ...


@contextmanager
def listen(
    address: str,
    *,
    hosts: list[str],
    authority: Authority,
    doorkeeper: Doorkeeper,
    switchboard: Switchboard,
) -> Iterator[None]:
    """Accept registries at `address` for a while. They may know us by any of `hosts`."""
    calls = _Calls(doorkeeper, switchboard)
    methods = {
        "Attend": grpc.stream_stream_rpc_method_handler(calls.attend),
        "Enrol": grpc.stream_unary_rpc_method_handler(calls.enrol),
        "Ping": grpc.stream_unary_rpc_method_handler(calls.ping),
    }
    server = grpc.server(
        ThreadPoolExecutor(_MAX_CALLS_AT_ONCE),
        handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)],
        options=(*OPTIONS, ("grpc.so_reuseport", 0), ("grpc.max_concurrent_streams", 2)),
        maximum_concurrent_rpcs=_MAX_CALLS_AT_ONCE,
    )
    key = new_key()
    credentials = grpc.ssl_server_credentials(
        [(key.encode(), authority.issue_to_server(hosts, key).encode())],
        root_certificates=authority.certificate.encode(),
        require_client_auth=True,
    )
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError:
        raise EpsiloError(f"Cannot listen on {address}. Free the port, or give --listen.") from None
    server.start()
    try:
        yield
    finally:
        server.stop(grace=None).wait()


class _Calls:
    def __init__(self, doorkeeper: Doorkeeper, switchboard: Switchboard) -> None:
        self._doorkeeper, self._board = doorkeeper, switchboard
        self._recent: dict[int, deque[float]] = defaultdict(
            lambda: deque(maxlen=MAX_CALLS_A_MINUTE)
        )

    def ping(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        """Tell the time to a caller in good standing. Its own connection is not disturbed."""
        with _refusing(context):
            self._greet(context)
        return str(time.time()).encode()

    def enrol(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        with _refusing(context):
            certificate = self._greet(context)
            with _deadline(_APPLICATION_WAIT, context.cancel):
                text = next(frames, b"")
            try:
                application = Application.model_validate_json(text[:MAX_REPLY_BODY])
            except ValueError:
                raise Malformed("The application for a certificate is malformed.") from None
            return self._doorkeeper.enrol(certificate, application).encode()
        return b""

    def attend(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Send one request, read its reply, and so on. What is unanswered goes again next time."""
        with _refusing(context):
            node = self._doorkeeper.identify(certificate := self._greet(context))
            end = certificate.not_valid_after_utc.timestamp()
            self._board.plug(node, context.cancel)
            try:
                yield b"welcome"
                while context.is_active() and time.time() < end:
                    if (parcel := self._board.next_for(node)) is not None:
                        yield from write_message(parcel.message)
                        self._board.answer(parcel, _read_reply(frames, parcel.message))
            finally:
                self._board.unplug(node, context.cancel)

    def _greet(self, context: grpc.ServicerContext) -> x509.Certificate:
        chain: Any = context.auth_context()["x509_pem_cert"]
        certificate = x509.load_pem_x509_certificate(chain[0])
        recent = self._recent[certificate.serial_number]
        if len(recent) == MAX_CALLS_A_MINUTE and time.monotonic() - recent[0] < 60:
            limit = f"This certificate has made {MAX_CALLS_A_MINUTE} calls within a minute."
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, limit)
        recent.append(time.monotonic())
        self._doorkeeper.check(certificate)
        theirs = str(dict(context.invocation_metadata()).get(VERSION_KEY, ""))[:6]
        if (version := int(theirs) if theirs.isdecimal() else 0) != VERSION:
            raise Denied(
                f"This registry speaks protocol {version} and the coordinator speaks {VERSION}. "
                f"The {'registry' if version < VERSION else 'coordinator'} must upgrade Epsilo."
            )
        return certificate


def _read_reply(frames: Iterator[bytes], request: Message) -> Message:
    weights = unpack_raw(request.content)[1]
    room = MAX_COUNTS + (0 if weights is None else 2 * len(weights.data))
    content = read_message(frames, max_body=MAX_REPLY_BODY, max_array=room)[1]
    return Message(content, reply_to=request)


@contextmanager
def _refusing(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        with suppress(EOFError, grpc.RpcError):  # the caller has gone
            yield
    except Denied as error:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
    except Malformed as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except EpsiloError:
        context.abort(grpc.StatusCode.UNAVAILABLE, "The coordinator cannot use its disk.")


@contextmanager
def _deadline(seconds: float, expire: Callable[[], object]) -> Iterator[None]:
    (timer := threading.Timer(seconds, expire)).start()
    try:
        yield
    finally:
        timer.cancel()

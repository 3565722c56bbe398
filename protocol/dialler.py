"""The registry's end of the link: one outbound connection, and no port of its own."""

import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..study.errors import EpsiloError
from .certificates import Application, Credentials, host_of
from .flower import ClientApp, Error, Message, grpc, new_context
from .frames import (
    MAX_REQUEST_ARRAY,
    MAX_REQUEST_BODY,
    OPTIONS,
    SERVICE,
    VERSION,
    VERSION_KEY,
    Malformed,
    read_message,
    write_message,
)

_WAIT = 30  # seconds

# What gRPC says, and what it means.
_DIAGNOSES = {
    ("hostname verification", "not in peer certificate"): (
        "Its certificate is not for the name {host!r}. Use the address in the invitation, or ask "
        "its operator to serve with --also {host}."
    ),
    ("certificate_verify_failed", "certificate verify failed"): (
        "Whatever answers there is not our coordinator. Check the address and this machine's "
        "clock, and exempt the address from TLS inspection."
    ),
    ("proxy",): "The HTTP proxy does not connect us. Check its address and its rules.",
    ("resol", "address lookup"): "The name {host!r} is not known here. Check its spelling and DNS.",
    ("refused",): "Nothing is listening there, or at the proxy. Is the coordinator serving?",
    ("timed out", "timeout", "deadline", "unreachable", "no route"): (
        "No answer comes. Check the network and the firewall."
    ),
    ("alert", "failed to connect"): (
        "It hangs up, as it does on a certificate that it does not accept. If that lasts, run "
        "`epsilo registry doctor`."
    ),
}


class Unreachable(EpsiloError):
    """The link is down, and may come back. Any other `EpsiloError` is a refusal for good."""


def enrol(credentials: Credentials, application: Application, *, proxy: str | None) -> str:
    """Return a new certificate."""
    return _call("Enrol", [application.model_dump_json().encode()], credentials, proxy).decode()


def ping(credentials: Credentials, *, proxy: str | None) -> float:
    """Return the coordinator's time in seconds, if it accepts this certificate or invitation."""
    try:
        return float(_call("Ping", [], credentials, proxy))
    except ValueError:
        raise Unreachable("The coordinator's answer is malformed. Tell its operator.") from None


def _call(method: str, frames: list[bytes], credentials: Credentials, proxy: str | None) -> bytes:
    with _dial(credentials, proxy) as channel:
        call = channel.stream_unary(f"/{SERVICE}/{method}")
        return call(iter(frames), timeout=_WAIT, metadata=_metadata())


def attend(
    credentials: Credentials, app: ClientApp, *, proxy: str | None, on_welcome: Callable[[], None]
) -> None:
    """Let `app` answer the coordinator's messages until the connection ends, which raises."""
    replies: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
    outgoing = (frame for reply in iter(replies.get, None) for frame in write_message(reply))
    context = new_context()
    with _dial(credentials, proxy) as channel:
        incoming = channel.stream_stream(f"/{SERVICE}/Attend")(outgoing, metadata=_metadata())
        try:
            next(incoming, None)
            on_welcome()
            while True:
                kind, content = read_message(
                    incoming, max_body=MAX_REQUEST_BODY, max_array=MAX_REQUEST_ARRAY
                )
                if isinstance(content, Error):
                    raise Malformed("An error is no request.")
                replies.put(app(Message(content, context.node_id, kind), context))
        except EOFError:
            raise Unreachable("The coordinator closed the connection.") from None
        except ValueError as error:  # also Flower's error for a kind that the app does not know
            raise Unreachable(f"The coordinator's message was refused: {error}") from None
        finally:
            replies.put(None)


def _metadata() -> tuple[tuple[str, str]]:
    return ((VERSION_KEY, str(VERSION)),)


@contextmanager
def _dial(credentials: Credentials, proxy: str | None) -> Iterator[grpc.Channel]:
    tls = grpc.ssl_channel_credentials(
        credentials.authority.encode(), credentials.key.encode(), credentials.certificate.encode()
    )
    options: list[tuple[str, int | str]] = [
        *OPTIONS,
        ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits an old one's back-off
        ("grpc.enable_retries", 0),
    ]
    if proxy is not None:  # gRPC also heeds https_proxy in the environment
        options.append(("grpc.http_proxy", proxy))
    try:
        with grpc.secure_channel(f"dns:///{credentials.address}", tls, options) as channel:
            yield channel
    except grpc.RpcError as error:
        raise _diagnose(error, credentials.address) from None


def _diagnose(error: grpc.RpcError, address: str) -> EpsiloError:
    details = (error.details() or "")[:400]
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        return EpsiloError(f"The coordinator at {address} refuses: {details}")
    if error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
        return Unreachable(f"The coordinator at {address} refuses for now: {details}")
    for signs, meaning in _DIAGNOSES.items():
        if any(sign in details.lower() for sign in signs):
            advice = meaning.format(host=host_of(address))
            return Unreachable(f"Cannot reach the coordinator at {address}. {advice}")
    return Unreachable(f"The connection to the coordinator at {address} was lost ({details}).")

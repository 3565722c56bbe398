"""The link's wire format: a message is a header, then its body and its array in chunks."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from ..study.frozen import Frozen
from .flower import Array, Error, Message, RecordDict
from .messages import pack_raw, unpack_raw

VERSION = 1
VERSION_KEY = "epsilo-protocol"
SERVICE = "epsilo.Link"

CHUNK = 2**20
MAX_REQUEST_BODY = 2**26
MAX_REQUEST_ARRAY = 2**30
MAX_REPLY_BODY = 2**14
MAX_COUNTS = 2**24
"""Bytes. A reply's array is at most this plus twice the request's."""

OPTIONS = (
    ("grpc.max_receive_message_length", CHUNK),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 120_000),  # on a slow line it waits behind a whole message
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


class Malformed(ValueError):
    """Its message never quotes what was received."""


class Header(Frozen):
    kind: str = Field(pattern=r"^[a-z.]{1,40}$")
    error: str | None = Field(default=None, max_length=200)
    body: int = Field(default=0, ge=0)
    dtype: Literal["<f4", "<u4", "<u8", "|u1"] | None = None
    array: int = Field(default=0, ge=0)


def write_message(message: Message) -> Iterator[bytes]:
    kind = message.metadata.message_type
    if message.has_error():
        yield Header(kind=kind, error=message.error.reason or "").model_dump_json().encode()
        return
    body, array = unpack_raw(message.content)
    data = b"" if array is None else array.data
    sizes = {"body": len(body), "dtype": array and array.dtype, "array": len(data)}
    yield Header.model_validate({"kind": kind} | sizes).model_dump_json().encode()
    for whole in body, data:
        yield from (whole[start : start + CHUNK] for start in range(0, len(whole), CHUNK))


def read_message(
    frames: Iterator[bytes], *, max_body: int, max_array: int
) -> tuple[str, RecordDict | Error]:
    """Return the next message's kind and content. Its sizes are checked before it is read.

    Raises `Malformed`, or `EOFError` if the frames end.
    """
    first = _next(frames)
    try:
        header = Header.model_validate_json(first[:1024])
    except ValueError:
        raise Malformed("A message's header is malformed.") from None
    if header.body > max_body or header.array > max_array:
        raise Malformed(f"A message is over its limit of {max_body:,} + {max_array:,} bytes.")
    body, data = _join(frames, header.body), _join(frames, header.array)
    if header.error is not None:
        return header.kind, Error(0, header.error)
    if header.dtype is None:
        return header.kind, pack_raw(body, None)
    shape = (len(data) // int(header.dtype[-1]),)
    return header.kind, pack_raw(body, Array(header.dtype, shape, "raw", data))


def _join(frames: Iterator[bytes], size: int) -> bytes:
    chunks = []
    for start in range(0, size, CHUNK):
        chunks.append(_next(frames))
        if len(chunks[-1]) != min(CHUNK, size - start):
            raise Malformed("A message is not as long as its header says.")
    return b"".join(chunks)


def _next(frames: Iterator[bytes]) -> bytes:
    if (frame := next(frames, None)) is None:
        raise EOFError
    return frame

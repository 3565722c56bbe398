"""The Flower `ClientApp`. It keeps nothing between messages, so any runtime can host it."""

import logging
from collections.abc import Callable
from typing import Protocol

from numpy.typing import NDArray

from ..privacy.noise import Share
from ..privacy.policy import Refusal, Refused
from ..protocol.flower import ClientApp, Context, Error, Message, RecordDict
from ..protocol.identity import Identity, digest
from ..protocol.messages import (
    Answer,
    Challenge,
    Ending,
    Head,
    Inquiry,
    Introduction,
    Reply,
    Request,
    Round,
    pack,
    to_array,
    unpack,
)
from ..study.errors import EpsiloError
from ..study.frozen import Frozen

_logger = logging.getLogger(__name__)


class Registry(Protocol):
    """Each method may raise `Refused`."""

    @property
    def identity(self) -> Identity: ...

    def head(self) -> Head | None: ...

    def compare(self, shown: Reply, /) -> None:
        """Check the ledger against an earlier reply."""

    def consider(self, inquiry: Inquiry, frozen: NDArray | None) -> bool:
        """Return whether the study is approved yet."""
        ...

    def release(self, round: Round, weights: NDArray | None) -> Share: ...

    def end(self, ending: Ending, weights: NDArray | None) -> bool:
        """Return whether it has all that it wants of the study, which may be the model."""
        ...


def _log_fault(error: Exception) -> None:
    trace = None if isinstance(error, EpsiloError) else error
    _logger.error(f"A request failed, and nothing was sent: {error}", exc_info=trace)


def build_app(
    open_registry: Callable[[Context], Registry],
    on_fault: Callable[[Exception], None] = _log_fault,
) -> ClientApp:
    app = ClientApp()

    def handle(respond: Callable[[Registry, RecordDict], RecordDict]):  # noqa: ANN202
        def handler(message: Message, context: Context) -> Message:
            try:
                return Message(respond(open_registry(context), message.content), reply_to=message)
            except Refused as refused:
                return Message(Error(0, refused.refusal), reply_to=message)
            except Exception as error:  # its text may quote a record, so it stays here
                on_fault(error)
                return Message(Error(0, Refusal.FAULT), reply_to=message)

        return handler

    app.query("introduce")(handle(_introduce))
    app.query("inquire")(handle(lambda registry, content: _answer(registry, content, Inquiry)))
    app.train("release")(handle(lambda registry, content: _answer(registry, content, Round)))
    app.query("end")(handle(lambda registry, content: _answer(registry, content, Ending)))
    return app


def _read[M: Frozen](content: RecordDict, kind: type[M]) -> tuple[M, NDArray | None]:
    try:
        return unpack(content, kind)
    except ValueError:
        raise Refused(Refusal.MALFORMED) from None


def _introduce(registry: Registry, content: RecordDict) -> RecordDict:
    return pack(Introduction.of(registry.identity, _read(content, Challenge)[0]))


def _answer(registry: Registry, content: RecordDict, kind: type[Request]) -> RecordDict:
    request, weights = _read(content, kind)
    verdict, share = "yes", None
    try:
        if request.witness is not None:
            registry.compare(request.witness)
        match request:
            case Inquiry():
                verdict = "yes" if registry.consider(request, weights) else "pending"
            case Round():
                share = to_array(registry.release(request, weights))
            case Ending():
                verdict = "yes" if registry.end(request, weights) else "pending"
    except Refused as refused:
        verdict = refused.refusal
    answer = Answer(
        request=request.digest,
        verdict=verdict,
        share=None if share is None else digest(share.data),
        head=registry.head(),
    )
    return pack(Reply.of(answer, registry.identity), share)

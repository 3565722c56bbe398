"""The `[model]` table of a study, and the public files that travel with it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from .frozen import Frozen
from .tokenizers import require_plain


class _Coder(Frozen):
    words: int = Field(default=3000, ge=1, le=50_000)
    """The most words to keep from the noised counts."""
    start: str | None = None
    """The folder of an earlier model to go on from."""


class Linear(_Coder):
    kind: Literal["linear"] = "linear"


class MTCNN(_Coder):
    kind: Literal["mtcnn"] = "mtcnn"
    tokenizer: str | None = None
    max_tokens: int = Field(default=1500, ge=8, le=20_000)
    embedding: int = Field(default=300, ge=1, le=2048)
    filters: int = Field(default=300, ge=1, le=2048)
    widths: tuple[Annotated[int, Field(ge=1, le=8)], ...] = Field(
        default=(3, 4, 5), min_length=1, max_length=8
    )
    dropout: float = Field(default=0.5, ge=0, lt=1)


def _default_to_linear(given: Any) -> Any:
    return {"kind": "linear", **given} if isinstance(given, dict) else given


Model = Annotated[Linear | MTCNN, Field(discriminator="kind"), BeforeValidator(_default_to_linear)]


class Attachments(Frozen):
    """What a study file points to, so that a registry needs neither the files nor the internet."""

    descriptions: dict[str, dict[str, tuple[str, ...]]] = {}
    """Task, then code, then its public wordings."""
    tokenizer: Annotated[str, AfterValidator(require_plain)] | None = None
    """The text of a Hugging Face `tokenizer.json`."""

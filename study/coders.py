"""The `[model]` table of a study, and the public files that travel with it."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .encoders import require_built_in
from .frozen import Frozen
from .tokenizers import require_plain

Width = Annotated[int, Field(ge=1, le=2048)]
Length = Annotated[int, Field(ge=8, le=20_000)]
Rate = Annotated[float, Field(ge=0, le=0.99)]
Options = Annotated[dict[str, bool | int | float | str], Field(max_length=100)]


class _Coder(Frozen):
    start: str | None = None
    """The folder of an earlier model to go on from."""


class _Hashing(_Coder):
    words: int = Field(default=3000, ge=1, le=50_000)
    """The most words to keep from the noised counts."""


class Linear(_Hashing):
    kind: Literal["linear"] = "linear"
    l1: float = Field(default=0, ge=0, le=10)
    """The price of a weight's size, which sets the weights of weak inputs to zero."""


class Network(_Hashing):
    """Reads words and events in their order."""

    kind: Literal["cnn", "lstm"]
    width: int = Field(default=32, ge=1, le=512)
    max_tokens: Length = 1500
    label_attention: bool = False
    language_loss: float = Field(default=0, ge=0, le=100)
    """The weight of predicting each next word, from which unlabelled notes teach too."""


class Deep(_Coder):
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of matrix products. Clipping and noise do not depend on it."""
    max_tokens: Length = 1500


class Embedded(Deep, _Hashing):
    tokenizer: str | None = None
    embeddings: str | None = None
    """A public model whose tokenizer and word embeddings to start from."""
    embedding: Width = 300

    @model_validator(mode="after")
    def _take_one_tokenizer(self) -> Self:
        if self.tokenizer and self.embeddings:
            raise ValueError("embeddings brings its own tokenizer. Remove the tokenizer key")
        return self


class MTCNN(Embedded):
    kind: Literal["mtcnn"] = "mtcnn"
    filters: Width = 300
    widths: tuple[Annotated[int, Field(ge=1, le=8)], ...] = Field(
        default=(3, 4, 5), min_length=1, max_length=8
    )
    dropout: Rate = 0.5


class HiSAN(Embedded):
    kind: Literal["hisan"] = "hisan"
    line: int = Field(default=15, ge=8, le=256)
    heads: int = Field(default=8, ge=1, le=32)
    head_width: int = Field(default=50, ge=1, le=256)
    dropout: Rate = 0.1


class Transformer(Deep):
    kind: Literal["transformer"] = "transformer"
    encoder: str
    train: Literal["head", "lora", "all"] = "head"
    rank: int = Field(default=8, ge=1, le=256)
    max_tokens: Length = 20_000
    chunk: Length = 256
    """The most tokens that the encoder reads at once."""


class Plugin(Deep, _Hashing):
    kind: Literal["plugin"] = "plugin"
    name: str = Field(max_length=100)
    """Of an entry point in the group `epsilo.models`."""
    options: Options = {}
    tokenizer: str | None = None


def _default_to_linear(given: Any) -> Any:
    return {"kind": "linear", **given} if isinstance(given, dict) else given


Settings = Linear | MTCNN | HiSAN | Transformer | Plugin | Network
Model = Annotated[Settings, Field(discriminator="kind"), BeforeValidator(_default_to_linear)]


def name_tokenizer(model: Settings) -> str | None:
    """Return where the model's tokenizer comes from, or None if it hashes words."""
    if isinstance(model, Embedded):
        return model.tokenizer or model.embeddings
    if isinstance(model, Plugin):
        return model.tokenizer
    return model.encoder if isinstance(model, Transformer) else None


def has_frozen_weights(model: Settings) -> bool:
    """Return whether a registry needs weights beyond those that each round brings."""
    return isinstance(model, Transformer) and model.train != "all"


class Attachments(Frozen):
    """What a study file points to, so that a registry needs neither the files nor the internet."""

    descriptions: dict[str, dict[str, tuple[str, ...]]] = {}
    """Task, then code, then its public wordings."""
    tokenizer: Annotated[str, AfterValidator(require_plain)] | None = None
    """The text of a Hugging Face `tokenizer.json`."""
    encoder: Annotated[str, AfterValidator(require_built_in)] | None = None
    """The text of a Hugging Face `config.json`."""
    weights_sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    weights: bytes | None = Field(default=None, exclude=True, repr=False)
    """A public model's, as safetensors. They travel and are stored beside the study."""

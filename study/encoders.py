"""Public Hugging Face encoders, as data: a configuration and weights, and never code."""

import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import EpsiloError

FAMILIES = (
    *("albert", "bert", "big_bird", "camembert", "deberta-v2", "distilbert", "electra"),
    *("longformer", "megatron-bert", "modernbert", "mpnet", "roberta", "xlm-roberta"),
)
"""Those that fetch nothing, and keep nothing from one report for the next. Some others do."""

_UNSAFE_KEYS = ("auto_map", "implementation", "quantization", "kernel_", "custom")  # may name code
_STATEFUL = ("dynamic", "longrope")  # positions that adapt to the longest input so far


def import_transformers() -> ModuleType:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # or it asks a service for other weights
    try:
        import transformers
    except ImportError:
        raise EpsiloError("This model needs Epsilo's `transformers` extra. Install it.") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def require_built_in(configuration: str) -> str:
    """Return `configuration`, or raise `ValueError` if it could bring code or keep state."""

    def check(table: dict[str, Any]) -> dict[str, Any]:
        if table.get("model_type", "embeddings") not in (*FAMILIES, "embeddings"):
            raise ValueError(f"An encoder must be of one of these families: {', '.join(FAMILIES)}")
        for key, value in table.items():
            if value in _STATEFUL:
                raise ValueError(f"An encoder may not remember reports, as {value} positions do")
            if key.startswith("_") or any(unsafe in key for unsafe in _UNSAFE_KEYS):
                raise ValueError(f"An encoder may not need code of its own, as {key!r:.40} does")
        return table

    try:
        if "model_type" not in json.loads(configuration, object_hook=check):
            raise TypeError
    except TypeError, RecursionError:
        raise ValueError("This is no encoder's configuration") from None
    return configuration


def make_encoder(configuration: str) -> Any:
    """Return the encoder, with random weights."""
    transformers = import_transformers()
    settings = transformers.AutoConfig.for_model(**json.loads(configuration))
    return _drop_pooler(
        transformers.AutoModel.from_config(settings, trust_remote_code=False)
    ).float()


def fetch_encoder(name: str, folder: Path, *, embeddings_only: bool) -> tuple[str, bytes]:
    """Return the configuration and weights in a subfolder of `folder`, or else on the hub."""
    import safetensors.torch

    source = str(folder / name) if (folder / name).is_dir() else name
    encoder = import_transformers().AutoModel.from_pretrained(
        source, trust_remote_code=False, use_safetensors=True, dtype="float32"
    )
    part = encoder.get_input_embeddings() if embeddings_only else _drop_pooler(encoder)
    weights = {key: tensor.clone().contiguous() for key, tensor in part.state_dict().items()}
    configuration = {k: v for k, v in encoder.config.to_diff_dict().items() if k[0] != "_"}
    configuration.pop("transformers_version", None)
    if embeddings_only:
        configuration = {"model_type": "embeddings", "shape": weights["weight"].shape}
    return require_built_in(json.dumps(configuration)), safetensors.torch.save(weights)


def _drop_pooler(encoder: Any) -> Any:
    """It is never used, and where a checkpoint lacks it, it would be random."""
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None
    return encoder

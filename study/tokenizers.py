"""Public tokenizers. One travels with a study and runs on records, so what it may do is limited.

A step that can make text much longer could exhaust a registry's memory whenever some word occurs,
which would tell the study's author that it does.
"""

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

_MOST_STEPS = 8
_LONGEST_AFFIX = 100
_PLAIN_STEPS = {
    *("BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Strip", "StripAccents"),
    *("BertPreTokenizer", "ByteLevel", "Digits", "Metaspace", "Punctuation", "Split"),
    *("Whitespace", "WhitespaceSplit"),
}
_SENTENCEPIECE = {"type": "Sequence", "normalizers": [{"type": "Nmt"}, {"type": "NFKC"}]}


def fetch_tokenizer(name: str, folder: Path) -> str:
    """Return the definition in a subfolder of `folder`, or else on the Hugging Face hub."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from tokenizers import Tokenizer

    if (folder / name).is_dir():
        tokenizer = Tokenizer.from_file(str(folder / name / "tokenizer.json"))
    else:
        tokenizer = Tokenizer.from_pretrained(name)
    # SentencePiece's table of replacements could hold anything, but is in practice this.
    definition = json.loads(
        tokenizer.to_str(),
        object_hook=lambda step: _SENTENCEPIECE if step.get("type") == "Precompiled" else step,
    )
    return require_plain(json.dumps(definition))


@lru_cache(maxsize=4)
def require_plain(definition: str) -> str:
    """Return `definition`, or raise `ValueError` if it does anything that is not allowed."""
    from tokenizers import Tokenizer

    try:  # as the library understands it, which is not always as it is labelled
        parts = json.loads(Tokenizer.from_str(definition).to_str())
    except Exception:
        raise ValueError("This is no tokenizer") from None
    steps = [*_flatten(parts["normalizer"]), *_flatten(parts["pre_tokenizer"])]
    odd = [step["type"] for step in steps if not _is_plain(step)]
    if odd or len(steps) > _MOST_STEPS or sum(s["type"] == "ByteLevel" for s in steps) > 1:
        raise ValueError(f"A tokenizer may not have {odd[0] if odd else 'so many'} steps")
    affixes = [value for value in parts["model"].values() if isinstance(value, str)]
    if parts["model"].get("dropout") or any(len(affix) > _LONGEST_AFFIX for affix in affixes):
        raise ValueError("A tokenizer may not have dropout, or very long affixes")
    return definition


def _flatten(step: Any) -> Iterator[Any]:
    if step and step["type"] == "Sequence":
        for inner in (*step.get("normalizers", ()), *step.get("pretokenizers", ())):
            yield from _flatten(inner)
    elif step:
        yield step


def _is_plain(step: Any) -> bool:
    added = {"Replace": "content", "Prepend": "prepend"}.get(step["type"])
    return len(step[added]) <= 1 if added else step["type"] in _PLAIN_STEPS

"""Cuts texts with a study's public tokenizer. No text can make that fail."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ..records.texts import Texts, split_texts
from ..records.words import Tokens


@lru_cache(maxsize=2)
def load_tokenizer(definition: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None  # its template could repeat a text any number of times
    return tokenizer


def find_markers(definition: str) -> tuple[list[int], list[int]]:
    """Return what the tokenizer puts before and after a text, such as [CLS] and [SEP]."""
    (tokenizer := Tokenizer.from_str(definition)).no_padding()
    encoding = tokenizer.encode("a")
    first = encoding.special_tokens_mask.index(0)
    added = list(zip(encoding.ids, encoding.special_tokens_mask, strict=True))
    return encoding.ids[:first], [token for token, special in added[first:] if special]


def cut_subwords(definition: str, texts: Texts) -> Tokens:
    tokenizer = load_tokenizer(definition)
    size = tokenizer.get_vocab_size()
    cut = (ids for piece in split_texts(texts) for ids in _encode(tokenizer, piece.to_list()))
    ids = [text[text < size].astype(np.int32) for text in cut]
    return Tokens.join(ids, [np.array([len(text) for text in ids], dtype=np.int64)])


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[NDArray[np.uint32]]:
    """A text that the tokenizer rejects has no tokens. An error would show that it exists."""
    try:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encodings]
    except KeyboardInterrupt, SystemExit:
        raise
    except BaseException:  # a panic in Rust is no `Exception`
        if len(texts) == 1:
            return [np.empty(0, dtype=np.uint32)]
        return [ids for text in texts for ids in _encode(tokenizer, [text])]

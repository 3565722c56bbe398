"""Text as hashed words, so that no vocabulary is ever taken from the records.

Saved models depend on every detail here. A change needs a new model format.
"""

import zlib
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.sparse import csr_array

from .patients import Indices

BUCKETS = 2**16

_TEXTS_AT_ONCE = 20_000


@dataclass(frozen=True)
class Tokens:
    """Texts as numbers: text `i` is `ids[starts[i]:starts[i + 1]]`."""

    ids: NDArray[np.int32]
    starts: Indices

    @classmethod
    def join(cls, ids: list[NDArray[np.int32]], lengths: list[Indices]) -> "Tokens":
        return cls(
            np.concatenate([np.empty(0, np.int32), *ids]),
            np.cumsum(np.concatenate([[0], *lengths]), dtype=np.int64),
        )

    def __len__(self) -> int:
        return len(self.starts) - 1

    def presence(self) -> csr_array:
        """Return [texts, BUCKETS], true where a text has a word."""
        marks = np.ones(len(self.ids), dtype=bool)
        matrix = csr_array((marks, self.ids, self.starts), shape=(len(self), BUCKETS), copy=True)
        matrix.sum_duplicates()
        return matrix


def hash_words(texts: pl.Series) -> Tokens:
    """Return each text's words, which are runs of letters and digits, as bucket numbers."""
    ids, lengths = [], []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        piece = texts.slice(start, _TEXTS_AT_ONCE).str.normalize("NFKC").str.to_lowercase()
        by_text = piece.str.extract_all(r"[\p{L}\p{N}]+")
        words = by_text.explode(empty_as_null=False)
        distinct = words.unique()
        buckets = [zlib.crc32(word.encode()) % BUCKETS for word in distinct]
        ids.append(words.replace_strict(distinct, buckets).cast(pl.Int32).to_numpy())
        lengths.append(by_text.list.len().cast(pl.Int64).to_numpy())
    return Tokens.join(ids, lengths)

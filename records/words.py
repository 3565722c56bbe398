"""Text as hashed words, so that no vocabulary is ever taken from the records.

Saved models depend on every detail here. A change needs a new model format.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from .patients import Indices

BUCKET_BITS = 18
BUCKETS = 2**BUCKET_BITS

_STEM = 7  # letters: `prostate` meets `prostatic`, in any language that inflects its endings
_HEADING = "diagnosis"
_HALF_PROMINENCE = 35  # words
_DISTANCE_BITS = 20
_TEXTS_AT_ONCE = 4096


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

    def __getitem__(self, text: int) -> NDArray[np.int32]:
        return self.ids[self.starts[text] : self.starts[text + 1]]

    def owners(self) -> Indices:
        """Return the text of each token."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def pieces(self) -> Iterator[tuple[slice, "Tokens"]]:
        """Yield the texts a few thousand at a time, and always at least one piece."""
        for first in range(0, max(1, len(self)), _TEXTS_AT_ONCE):
            starts = self.starts[first : first + _TEXTS_AT_ONCE + 1]
            piece = Tokens(self.ids[starts[0] : starts[-1]], starts - starts[0])
            yield slice(first, first + len(piece)), piece


@dataclass(frozen=True)
class Bags:
    """The distinct words of each text, as two matrices [texts, BUCKETS] with the same entries."""

    mentions: csr_array
    prominence: csr_array
    """From 1 for a word that opens the text or follows `diagnosis`, toward 0 further on."""


def split_texts(texts: pl.Series) -> Iterator[pl.Series]:
    return (texts.slice(first, _TEXTS_AT_ONCE) for first in range(0, len(texts), _TEXTS_AT_ONCE))


def hash_words(texts: pl.Series) -> Tokens:
    """Return each text's words, which are runs of letters and digits, as bucket numbers."""
    ids, lengths = [], []
    for piece in split_texts(texts):
        by_text = piece.str.normalize("NFKC").str.to_lowercase().str.extract_all(r"[\p{L}\p{N}]+")
        words = by_text.explode(empty_as_null=False)
        distinct = words.unique()
        buckets = [_hash(word) for word in distinct]
        ids.append(words.replace_strict(distinct, buckets).cast(pl.Int32).to_numpy())
        lengths.append(by_text.list.len().cast(pl.Int64).to_numpy())
    return Tokens.join(ids, lengths)


def _hash(word: str) -> int:
    return zlib.crc32(word[:_STEM].encode()) % BUCKETS


def bag_words(words: Tokens) -> Bags:
    pieces = [_bag_piece(piece) for _, piece in words.pieces()]
    return Bags(
        csr_array(vstack([piece.mentions for piece in pieces])),
        csr_array(vstack([piece.prominence for piece in pieces])),
    )


def _bag_piece(words: Tokens) -> Bags:
    texts, places = words.owners(), np.arange(len(words.ids))
    anchors = np.where(words.ids == _hash(_HEADING), places, words.starts[texts])
    distances = np.minimum(places - np.maximum.accumulate(anchors), 2**_DISTANCE_BITS - 1)
    # One sort brings a text's mentions of a word together, the most prominent first.
    keys = np.sort((texts << BUCKET_BITS | words.ids) << _DISTANCE_BITS | distances)
    firsts = np.flatnonzero(np.diff(keys >> _DISTANCE_BITS, prepend=-1))
    entries, nearest = np.divmod(keys[firsts], 2**_DISTANCE_BITS)
    starts = np.searchsorted(entries, np.arange(len(words) + 1) << BUCKET_BITS).astype(np.int32)
    buckets = (entries % BUCKETS).astype(np.int32)

    def matrix(values: NDArray) -> csr_array:
        return csr_array((values.astype(np.float32), buckets, starts), (len(words), BUCKETS))

    return Bags(
        matrix(np.diff(firsts, append=len(keys))), matrix(1 / (1 + nearest / _HALF_PROMINENCE))
    )

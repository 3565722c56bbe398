"""Text as hashed words, so that no vocabulary is ever taken from the records.

Saved models depend on every detail here. A change needs a new model format.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.sparse import csr_array

from .masking import change_beyond_ascii
from .patients import Indices
from .texts import Texts, encode_texts, split_texts
from .threads import map_ahead

BUCKET_BITS = 18
BUCKETS = 2**BUCKET_BITS

_STEM = 7  # letters: `prostate` meets `prostatic`, in any language that inflects its endings
_HEADING = "diagnosis"
_HALF_PROMINENCE = 35  # words
_DISTANCE_BITS = 16
_TEXTS_AT_ONCE = 512
_MOST_MENTIONS = 2**16 - 1

# A stem is a number whose bytes are its letters. These keep the first none, one, two... of them.
_FIRST_BYTES = np.array([256**count - 1 for count in range(_STEM + 1)], dtype=np.uint64)
_BEYOND_ASCII = np.uint64(0x80808080_80808080)
_WIDE_SEPARATOR = r"[^\p{L}\p{N}\x00-\x7f]"
_WORD_BYTES = bytes(b if b > 127 else ord(chr(b).lower()) * chr(b).isalnum() for b in range(256))


@dataclass(frozen=True)
class Tokens:
    """Texts as numbers: text `i` is `ids[starts[i]:starts[i + 1]]`."""

    ids: NDArray[np.int32]
    starts: Indices

    @classmethod
    def join(cls, ids: list[NDArray[np.int32]], lengths: list[Indices]) -> Tokens:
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

    def pieces(self) -> Iterator[tuple[slice, Tokens]]:
        """Yield the texts a few hundred at a time, and always at least one piece."""
        for first in range(0, max(1, len(self)), _TEXTS_AT_ONCE):
            starts = self.starts[first : first + _TEXTS_AT_ONCE + 1]
            piece = Tokens(self.ids[starts[0] : starts[-1]], starts - starts[0])
            yield slice(first, first + len(piece)), piece


@dataclass(frozen=True)
class Prominence:
    """From 1 for a word that opens the text or follows `diagnosis`, toward 0 further on."""

    distances: csr_array
    """In words. These take half the room, so rows are worked out as they are asked for."""

    def __getitem__(self, texts: slice | Indices) -> csr_array:
        rows = csr_array(self.distances[texts])
        rows.data = 1 / (1 + rows.data.astype(np.float32) / _HALF_PROMINENCE)
        return rows


@dataclass(frozen=True)
class Bags:
    """The distinct words of each text, as two matrices [texts, BUCKETS] with the same entries."""

    mentions: csr_array
    """Whole numbers of 16 bits."""
    prominence: Prominence


def hash_words(texts: Texts) -> Tokens:
    """Return each text's words, which are runs of letters and digits, as bucket numbers."""
    ids, lengths = bytearray(), []  # it grows in place, where joining arrays takes twice the room
    for buckets, counts in map_ahead(_hash_piece, split_texts(texts)):
        ids += buckets.tobytes()
        lengths.append(counts)
    return Tokens(np.frombuffer(ids, np.int32), np.cumsum(np.concatenate([[0], *lengths])))


def _hash_piece(texts: pl.Series) -> tuple[NDArray[np.int32], Indices]:
    """Return every word's bucket, and how many each text has, without making a string of each."""
    texts = change_beyond_ascii(
        texts, lambda wide: wide.str.to_lowercase().str.replace_all(_WIDE_SEPARATOR, " ")
    )
    encoded, bounds = encode_texts(texts + " ")
    content = b"".join([encoded, bytes(8)]).translate(_WORD_BYTES)
    inside = np.frombuffer(content, np.uint8) != 0
    edges = np.flatnonzero(np.diff(inside, prepend=False))
    starts, ends = edges[::2], edges[1::2]
    eights = np.ndarray(len(content) - 7, "<u8", content, strides=1)  # one starts at every byte
    stems = eights[starts] & _FIRST_BYTES[np.minimum(ends - starts, _STEM)]
    wide = np.flatnonzero(stems & _BEYOND_ASCII)  # whose letters take several bytes
    stems[wide] = [
        zlib.crc32(content[start:end].decode()[:_STEM].encode())
        for start, end in zip(starts[wide].tolist(), ends[wide].tolist(), strict=True)
    ]
    return _hash(stems), np.diff(np.searchsorted(starts, bounds))


def _hash(stems: NDArray[np.uint64]) -> NDArray[np.int32]:
    """Multiply, fold and multiply, so that every letter has a say in the top bits."""
    mixed = stems * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> 32
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> 64 - BUCKET_BITS).astype(np.int32)


def bag_words(words: Tokens) -> Bags:
    # Room that is never written to takes no memory.
    arrays = [np.empty(len(words.ids), kind) for kind in (np.int32, np.uint16, np.uint16)]
    starts = np.zeros(len(words) + 1, np.int32 if len(words.ids) < 2**31 else np.int64)
    bagged = map_ahead(lambda piece: (piece[0], *_bag_piece(piece[1])), words.pieces())
    for rows, own_starts, *entries in bagged:
        starts[rows.start : rows.stop + 1] = starts[rows.start] + own_starts
        for array, values in zip(arrays, entries, strict=True):
            array[starts[rows.start] : starts[rows.stop]] = values
    buckets, *values = (array[: starts[-1]] for array in arrays)
    mentions, distances = (csr_array((v, buckets, starts), (len(words), BUCKETS)) for v in values)
    return Bags(mentions, Prominence(distances))


def _bag_piece(words: Tokens) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return where each text's entries start, and their buckets, mentions and distances."""
    count = len(words.ids)
    headings = np.flatnonzero(words.ids == _HEADING_BUCKET)
    anchors = np.sort(np.concatenate([words.starts, headings]))
    distances = np.arange(count) - np.repeat(anchors[:-1], np.diff(anchors))
    # One sort brings a text's mentions of a word together, the most prominent first.
    keys = (words.owners() << BUCKET_BITS | words.ids) << _DISTANCE_BITS
    keys |= np.minimum(distances, 2**_DISTANCE_BITS - 1)
    keys.sort()
    entries = keys >> _DISTANCE_BITS
    firsts = np.flatnonzero(np.r_[count > 0, entries[1:] != entries[:-1]])
    return (
        np.searchsorted(firsts, words.starts),
        entries[firsts] & BUCKETS - 1,
        np.minimum(np.diff(firsts, append=count), _MOST_MENTIONS),
        keys[firsts] & 2**_DISTANCE_BITS - 1,
    )


_HEADING_BUCKET = hash_words(pl.Series([_HEADING])).ids[0]

"""Matches reports against the public wording of a task's codes. It costs no budget.

Saved models depend on every detail here. A change needs a new model format.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array

from ..records.patients import Indices
from ..records.words import BUCKET_BITS, BUCKETS, Bags, Tokens, hash_words
from ..study.schema import Study

NO_CODE = -1
KINDS = 3
"""Of evidence: a whole phrase, words that are repeated, and words that are prominent."""

_BEST = 16  # codes kept for each report
_NEAR = 4  # words
_LONGEST_PHRASE = 12  # words
_ASIDES = r"\[[^\]]*\]|\([^)]*\)|\bNOS\b"  # a code book's notes, and "not otherwise specified"


@dataclass(frozen=True)
class Matches:
    """The codes whose wording fits each report best."""

    codes: NDArray[np.int32]
    """[reports, best]: a position in the code list, or `NO_CODE`."""
    evidence: NDArray[np.float32]
    """[reports, best, KINDS]"""


class Glossary:
    """One task's wordings, as hashed words and pairs of words."""

    def __init__(self, size: int, wordings: Sequence[tuple[int, str]]) -> None:
        """`wordings` pairs a position in a code list of this `size` with one way to say it."""
        texts = pl.Series([text for _, text in wordings], dtype=pl.String)
        words = hash_words(texts.str.replace_all(_ASIDES, " "))
        phrases = sorted(
            {
                (code, tuple(sorted(set(words[i][:_LONGEST_PHRASE].tolist()))))
                for i, (code, _) in enumerate(wordings)
                if len(words[i])
            }
        )
        codes = np.array([code for code, _ in phrases], dtype=np.int64)
        self.described, self._owners = np.unique(codes, return_inverse=True)

        by_phrase = _mark([phrase for _, phrase in phrases], BUCKETS)
        by_code = csr_array(_mark(codes[:, None].tolist(), size).T @ by_phrase)
        uses = np.bincount(by_code.indices, minlength=BUCKETS)
        rarity = np.log((len(self.described) + 1) / np.maximum(uses, 1))
        weighted = csr_array(by_code @ diags_array(rarity))
        lengths = np.sqrt(weighted.power(2).sum(axis=1)).clip(min=1e-9)
        self.profiles = csr_array(diags_array(1 / lengths) @ weighted, dtype=np.float32)
        """[codes, BUCKETS]: the words that tell a code from the others, at unit length."""

        pairs = [_pair_up(phrase) for _, phrase in phrases]
        self._pairs = np.unique(np.fromiter(itertools.chain(*pairs), dtype=np.int64))
        numbered = [np.searchsorted(self._pairs, keys).tolist() for keys in pairs]
        self._phrases = csr_array(_mark(numbered, len(self._pairs)).T)
        # A phrase's worth grows with its rarity, and falls with the square of what is missing.
        self._worth = np.sqrt(by_phrase @ rarity) / 3 / np.array([len(p) ** 2 for p in pairs])
        self._by_word = csr_array(self.profiles[self.described].T)
        self._known = uses > 0

    def match(self, words: Tokens, bags: Bags) -> Matches:
        """Return the best matches of each text. They depend on no other text."""
        pieces = [
            self._match_piece(piece, bags.mentions[rows], bags.prominence[rows])
            for rows, piece in words.pieces()
        ]
        return Matches(
            np.concatenate([piece.codes for piece in pieces]),
            np.concatenate([piece.evidence for piece in pieces]),
        )

    def _match_piece(self, words: Tokens, mentions: csr_array, prominence: csr_array) -> Matches:
        repeated = mentions.copy()
        repeated.data = np.log1p(repeated.data) / 2
        kinds = (
            self._match_phrases(words),
            csr_array(repeated @ self._by_word).toarray(),
            csr_array(prominence @ self._by_word).toarray(),
        )
        totals, best = torch.from_numpy(sum(kinds[1:], kinds[0])).topk(
            min(_BEST, len(self.described))
        )
        return Matches(
            np.where(totals > 0, self.described[best.numpy()], NO_CODE).astype(np.int32),
            np.stack([np.take_along_axis(kind, best.numpy(), axis=1) for kind in kinds], axis=-1),
        )

    def _match_phrases(self, words: Tokens) -> NDArray[np.float32]:
        """Return [texts, described]: the worth of each code's best phrase, in any word order."""
        places = np.flatnonzero(self._known[words.ids])
        ids, texts = words.ids[places].astype(np.int64), words.owners()[places]
        places += texts * _NEAR  # no word is near one of another text
        rows, keys = [texts], [_key(ids, ids)]
        for gap in range(1, _NEAR + 1):
            near = np.flatnonzero(places[gap:] - places[:-gap] <= _NEAR)
            rows.append(texts[near])
            keys.append(_key(ids[near], ids[near + gap]))
        rows, keys = np.concatenate(rows), np.concatenate(keys)
        pairs = np.searchsorted(self._pairs[:-1], keys)
        listed = self._pairs[pairs] == keys
        present = csr_array(
            (np.ones(listed.sum(), dtype=bool), (rows[listed], pairs[listed])),
            (len(words), len(self._pairs)),
        )
        found = csr_array(present @ self._phrases).tocoo()
        best = np.zeros((len(words), len(self.described)), dtype=np.float32)
        cells = found.row * np.int64(best.shape[1]) + self._owners[found.col]
        worth = (found.data**2 * self._worth[found.col]).astype(np.float32)
        np.maximum.at(best.reshape(-1), cells, worth)
        return best


def read_glossaries(study: Study) -> list[Glossary]:
    """Return the glossary of each task. It is empty if the task's codes have no wording."""
    glossaries = []
    for name, task in study.tasks.items():
        codes = task.code_list
        given = study.attachments.descriptions.get(name, {})
        wordings = [*codes.wording.items(), *((c, w) for c, many in given.items() for w in many)]
        known = tuple((codes.positions[c], w) for c, w in wordings if c in codes.positions)
        glossaries.append(_build(len(codes.codes), known))
    return glossaries


_build = lru_cache(maxsize=128)(Glossary)


def _mark(rows: Sequence[Sequence[int]], width: int) -> csr_array:
    starts = np.cumsum([0, *map(len, rows)])
    columns = np.fromiter(itertools.chain(*rows), dtype=np.int64)
    return csr_array((np.ones(len(columns), np.float32), columns, starts), (len(rows), width))


def _pair_up(phrase: Sequence[int]) -> list[int]:
    pairs = list(itertools.combinations(phrase, 2)) or [(phrase[0], phrase[0])]
    return _key(*np.array(pairs).T).tolist()


def _key(first: Indices, second: Indices) -> Indices:
    return np.minimum(first, second) << BUCKET_BITS | np.maximum(first, second)

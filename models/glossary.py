"""Matches reports against the public wording of a task's codes. It costs no budget.

Saved models depend on every detail here. A change needs a new model format.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array, vstack

from ..records.patients import Indices
from ..records.threads import map_ahead
from ..records.words import BUCKET_BITS, BUCKETS, Bags, Tokens, hash_words
from ..study.schema import Study

NO_CODE = -1
KINDS = 3
"""Of evidence: a whole phrase, words that are repeated, and words that are prominent."""

_BEST = 16  # codes kept for each report
_TEXT_BITS = 20  # for the number of a text in its piece
_NEAR = 4  # words
_LONGEST_PHRASE = 12  # words
_ASIDES = r"\[[^\]]*\]|\([^)]*\)|\bNOS\b"  # a code book's notes, and "not otherwise specified"


class Matches(NamedTuple):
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
        self.described, self.owners = np.unique(codes, return_inverse=True)

        by_phrase = _mark([phrase for _, phrase in phrases], BUCKETS)
        by_code = csr_array(_mark(codes[:, None].tolist(), size).T @ by_phrase)
        uses = np.bincount(by_code.indices, minlength=BUCKETS)
        rarity = np.log((len(self.described) + 1) / np.maximum(uses, 1))
        weighted = csr_array(by_code @ diags_array(rarity))
        lengths = np.sqrt(weighted.power(2).sum(axis=1)).clip(min=1e-9)
        self.profiles = csr_array(diags_array(1 / lengths) @ weighted, dtype=np.float32)
        """[codes, BUCKETS]: the words that tell a code from the others, at unit length."""

        self.pairs = [_pair_up(phrase) for _, phrase in phrases]
        # A phrase's worth grows with its rarity, and falls with the square of what is missing.
        self.worth = np.sqrt(by_phrase @ rarity) / 3 / np.array([len(p) ** 2 for p in self.pairs])


class Matcher:
    """Matches texts against every task's glossary, in one pass over their words."""

    def __init__(self, *glossaries: Glossary) -> None:
        self._described = [glossary.described for glossary in glossaries]
        self._starts = np.cumsum([0, *map(len, self._described)])  # of each task's columns
        pairs = [own for glossary in glossaries for own in glossary.pairs]
        self._pairs = np.unique(np.fromiter(itertools.chain(*pairs), dtype=np.int64))
        numbered = [np.searchsorted(self._pairs, keys).tolist() for keys in pairs]
        self._phrases = csr_array(_mark(numbered, len(self._pairs)).T)
        self._worth = np.concatenate([glossary.worth for glossary in glossaries])
        self._owners = np.concatenate(
            [own.owners + start for own, start in zip(glossaries, self._starts, strict=False)]
        )
        profiles = vstack([glossary.profiles[glossary.described] for glossary in glossaries])
        self._by_word = csr_array(profiles.T, dtype=np.complex64)
        lesser, greater = np.divmod(self._pairs, BUCKETS)
        self._known = np.isin(np.arange(BUCKETS), [lesser, greater])
        # Most pairs in a report are in no phrase, as the sum of their buckets shows at a glance.
        self._sums = np.isin(np.arange(2 * BUCKETS), lesser + greater)

    def match(self, words: Tokens, bags: Bags) -> list[Matches]:
        """Return each task's best matches of each text. They depend on no other text."""

        def match(numbered: tuple[slice, Tokens]) -> list[Matches]:
            rows, piece = numbered
            return self._match_piece(piece, bags.mentions[rows], bags.prominence[rows])

        return [
            Matches(*(np.concatenate(arrays) for arrays in zip(*pieces, strict=True)))
            for pieces in zip(*map_ahead(match, words.pieces()), strict=True)
        ]

    def _match_piece(
        self, words: Tokens, mentions: csr_array, prominence: csr_array
    ) -> list[Matches]:
        # As the two parts of one complex number, two kinds take a single product.
        prominence.data = np.log1p(mentions.data) / 2 + 1j * prominence.data
        by_word = csr_array(prominence @ self._by_word).toarray()
        kinds = self._match_phrases(words), by_word.real, by_word.imag
        totals, matches = torch.from_numpy(sum(kinds[1:], kinds[0])), []
        for described, start in zip(self._described, self._starts, strict=False):
            own = totals[:, start : start + len(described)]
            fits, best = (a.numpy() for a in own.topk(min(_BEST, len(described))))
            evidence = [np.take_along_axis(kind, best + start, axis=1) for kind in kinds]
            codes = np.where(fits > 0, described[best], NO_CODE).astype(np.int32)
            matches.append(Matches(codes, np.stack(evidence, axis=-1)))
        return matches

    def _match_phrases(self, words: Tokens) -> NDArray[np.float32]:
        """Return [texts, columns]: the worth of each code's best phrase, in any word order."""
        places = np.flatnonzero(self._known.take(words.ids))
        ids = words.ids[places]
        texts = np.repeat(np.arange(len(words)), np.diff(np.searchsorted(places, words.starts)))
        places += texts * _NEAR  # no word is near one of another text
        rows, keys = [], []
        for gap in range(_NEAR + 1):
            firsts = max(0, len(ids) - gap)
            likely = self._sums.take(ids[:firsts] + ids[gap:])
            near = np.flatnonzero(likely & (places[gap:] - places[:firsts] <= _NEAR))
            rows.append(texts[near])
            keys.append(_key(*(ids[near + own].astype(np.int64) for own in (0, gap))))
        # Sorted, they are looked up several times as fast.
        cells = np.sort(np.concatenate(keys) << _TEXT_BITS | np.concatenate(rows))
        keys, rows = cells >> _TEXT_BITS, cells & 2**_TEXT_BITS - 1
        pairs = np.searchsorted(self._pairs[:-1], keys)
        listed = self._pairs[pairs] == keys
        present = csr_array(
            (np.ones(listed.sum(), dtype=bool), (rows[listed], pairs[listed])),
            (len(words), len(self._pairs)),
        )
        found = csr_array(present @ self._phrases).tocoo()
        best = np.zeros((len(words), self._starts[-1]), dtype=np.float32)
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


def read_matcher(study: Study) -> Matcher:
    """Going through a study's wordings takes longer than coding a report, so keep the latest."""
    known, matcher = _latest[0]
    if matcher is None or known() is not study:
        _latest[0] = weakref.ref(study), (matcher := _combine(*read_glossaries(study)))
    return matcher


_latest: list[tuple[Callable[[], Study | None], Matcher | None]] = [(lambda: None, None)]
_build, _combine = lru_cache(maxsize=128)(Glossary), lru_cache(maxsize=16)(Matcher)


def _mark(rows: Sequence[Sequence[int]], width: int) -> csr_array:
    starts = np.cumsum([0, *map(len, rows)])
    columns = np.fromiter(itertools.chain(*rows), dtype=np.int64)
    return csr_array((np.ones(len(columns), np.float32), columns, starts), (len(rows), width))


def _pair_up(phrase: Sequence[int]) -> list[int]:
    pairs = list(itertools.combinations(phrase, 2)) or [(phrase[0], phrase[0])]
    return _key(*np.array(pairs).T).tolist()


def _key(first: Indices, second: Indices) -> Indices:
    return np.minimum(first, second) << BUCKET_BITS | np.maximum(first, second)

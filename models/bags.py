"""Weighs a bag of hashed tokens. Saved models depend on every detail here."""

from collections.abc import Collection, Mapping

import numpy as np
from scipy.sparse import csr_array, diags_array

from ..records.cells import Numbers
from ..records.patients import Indices
from .corpus import Corpus

_REPETITION, _PROMINENCE = 1.7, 4.0
_LEAST_REMAINDER = 0.1  # of a bag's length, once the common direction is taken out


def stress_words(corpus: Corpus, records: Indices) -> csr_array:
    words = corpus.bags.mentions[records].astype(np.float64)
    prominence = corpus.bags.prominence[records].data
    words.data = 1 + _REPETITION * np.log(words.data) + _PROMINENCE * prominence
    return words


def describe_bag(shares: Mapping[int, float], counted: Collection[int]) -> tuple[Numbers, Numbers]:
    """Return each token's rarity, and the unit direction that all bags have in common."""
    own = np.array(list(shares.values()))
    rarity = 1 - np.log(own)
    common = np.where(np.isin(list(shares), list(counted)), own * rarity, 0)
    return rarity, common / (np.linalg.norm(common) or 1)


def normalise_bag(bags: csr_array, rarity: Numbers, common: Numbers) -> tuple[csr_array, Numbers]:
    """Return `rows` and `along`, where `rows - outer(along, common)` is of length at most one."""
    bags.data *= rarity[bags.indices]
    along, squares = bags @ common, bags.power(2).sum(axis=1)
    lengths = np.sqrt(np.maximum(squares - along**2, _LEAST_REMAINDER**2 * squares))
    inverses = 1 / np.where(lengths > 0, lengths, 1)
    return csr_array(diags_array(inverses) @ bags), along * inverses

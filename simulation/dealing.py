"""Gives records to simulated registries."""

import hashlib
import math

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..records.patients import Grouping, Indices

Dealt = dict[str, Indices]
"""Each registry's records."""


def deal_evenly(grouping: Grouping, registries: int) -> Dealt:
    """Deal whole patients, in an order that looks random."""
    homes = np.empty(len(grouping), np.int64)
    homes[_shuffle(grouping)] = np.arange(len(grouping)) % registries
    return _gather(grouping, homes, registries)


def deal_by_size(grouping: Grouping, registries: int, *, concentration: float, seed: int) -> Dealt:
    """Give the registries sizes that are drawn from a Dirichlet distribution, the largest first."""
    shares = np.sort(np.random.default_rng(seed).dirichlet([concentration] * registries))[::-1]
    homes = np.empty(len(grouping), np.int64)
    first = np.arange(min(registries, len(grouping)))  # so that none is empty
    homes[_shuffle(grouping)] = np.append(first, _cut(len(grouping) - len(first), shares))
    return _gather(grouping, homes, registries)


def deal_by_label(
    grouping: Grouping, labels: Indices, registries: int, *, concentration: float, seed: int
) -> Dealt:
    """Spread each label by its own Dirichlet draw. A patient goes by their first record's label.

    The draws follow from the seed and the label, so a test file gets the training file's skew.
    """
    order, homes = _shuffle(grouping), np.empty(len(grouping), np.int64)
    firsts = labels[grouping.starts[order]]
    for label in np.unique(firsts).tolist():
        shares = np.random.default_rng([seed, label % 2**32]).dirichlet(
            [concentration] * registries
        )
        patients = order[firsts == label]
        homes[patients] = _cut(len(patients), shares)
    return _gather(grouping, homes, registries)


def deal_by_name(names: pl.Series) -> Dealt:
    """Return the records under each of `names`, whatever its case and spacing."""
    names = names.str.replace_all(r"[\s\p{C}]+", " ").str.strip_chars().str.head(100)
    groups = (
        pl.DataFrame({"name": names})
        .with_row_index("record")
        .group_by(pl.col("name").str.to_lowercase().alias("key"))
        .agg(pl.col("name").min(), "record")
        .sort("key")
    )
    return {name: np.array(records, dtype=np.int64) for _, name, records in groups.iter_rows()}


def thin(dealt: Dealt, grouping: Grouping, *, share: float, seed: int) -> Dealt:
    """Keep a share of the patients. A larger share keeps all who are in a smaller one."""
    if share == 1:
        return dealt
    kept = np.zeros(len(grouping), bool)
    kept[_shuffle(grouping, f"share {seed} ")[: math.ceil(share * len(grouping))]] = True
    return {name: records[kept[grouping.owners[records]]] for name, records in dealt.items()}


def _shuffle(grouping: Grouping, salt: str = "") -> Indices:
    return np.argsort([hashlib.sha256((salt + p).encode()).digest() for p in grouping.identifiers])


def _cut(count: int, shares: NDArray[np.float64]) -> Indices:
    """Return the homes of `count` patients in a row."""
    return np.searchsorted(np.cumsum(shares)[:-1], (np.arange(count) + 0.5) / max(count, 1))


def _gather(grouping: Grouping, homes: Indices, registries: int) -> Dealt:
    return {
        f"registry {number + 1}": grouping.records_of(np.flatnonzero(homes == number))
        for number in range(registries)
    }

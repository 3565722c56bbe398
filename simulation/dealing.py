"""Gives records to simulated registries."""

import hashlib

import numpy as np
import polars as pl

from ..records.patients import Grouping, Indices
from ..study.errors import EpsiloError
from ..study.schema import MAX_REGISTRIES


def deal_evenly(grouping: Grouping, registries: int) -> dict[str, Indices]:
    """Return each registry's records. Whole patients are dealt, in an order that looks random."""
    if type(registries) is not int or not 1 <= registries <= MAX_REGISTRIES:
        raise EpsiloError(f"registries is {registries!r}. Give 1 to {MAX_REGISTRIES}.")
    order = np.argsort([hashlib.sha256(name.encode()).digest() for name in grouping.identifiers])
    return {
        f"registry {number + 1}": grouping.records_of(np.sort(order[number::registries]))
        for number in range(registries)
    }


def deal_by_name(names: pl.Series) -> dict[str, Indices]:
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

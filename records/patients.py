"""Records grouped by patient, the unit of privacy."""

import hashlib
import itertools
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from .texts import Texts, split_texts

Indices = NDArray[np.int64]

MISSING = -1
UNREADABLE = -2
INAPPLICABLE = -3
"""A screening task has found the record negative, so it has no code."""


@dataclass(frozen=True)
class Grouping:
    """Which records belong to which patient: patient `i` owns `starts[i]` up to `starts[i + 1]`."""

    identifiers: pl.Series
    starts: Indices

    @classmethod
    def of(cls, identifiers: pl.Series) -> tuple[Grouping, Indices]:
        """Group records by their `identifiers`, and return the order that puts them in groups."""
        groups = (
            pl.DataFrame({"patient": identifiers})
            .with_row_index("record")
            .sort("patient", maintain_order=True)
        )
        runs = groups["patient"].rle().struct.unnest()
        starts = np.concatenate([[0], np.cumsum(runs["len"].to_numpy(), dtype=np.int64)])
        return cls(runs["value"], starts), groups["record"].to_numpy().astype(np.int64)

    def __len__(self) -> int:
        return len(self.identifiers)

    @cached_property
    def sizes(self) -> Indices:
        """How many records each patient has."""
        return np.diff(self.starts)

    @cached_property
    def owners(self) -> Indices:
        """The patient of each record."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def records_of(self, patients: Indices) -> Indices:
        """Return the records of `patients`, patient after patient."""
        sizes = self.sizes[patients]
        before = np.cumsum(sizes) - sizes
        return np.repeat(self.starts[patients] - before, sizes) + np.arange(sizes.sum())


@dataclass(frozen=True)
class Patients:
    """Labelled reports, with each patient's records side by side."""

    grouping: Grouping
    texts: Texts
    labels: Indices
    """[records, tasks]: a position in the task's code list, or one of the three numbers above.

    A task that has no one code has its own numbering, which `targets.py` explains.
    """
    inputs: pl.DataFrame = field(default_factory=pl.DataFrame)
    """All but the texts, as `inputs.py` lays them out."""
    targets: pl.DataFrame = field(default_factory=pl.DataFrame)
    """Under a task's name, what a label cannot hold: the time, or all of the codes."""

    def select(self, records: Indices) -> Patients:
        """Return only `records`."""
        identifiers = self.grouping.identifiers.gather(self.grouping.owners[records])
        frames = (take_rows(frame, records) for frame in (self.inputs, self.targets))
        texts, labels = self.texts.gather(records), self.labels[records]
        return group_by_patient(identifiers, texts, labels, *frames)[0]

    def hash_records(self) -> Indices:
        """Return a number for each record's patient and inputs. Adapted models store these."""
        identifiers = self.grouping.identifiers.gather(self.grouping.owners)
        texts = itertools.chain.from_iterable(split_texts(self.texts))
        rows = self.inputs.write_ndjson().split("\n") if self.inputs.width else itertools.repeat("")
        joined = map("\0".join, zip(identifiers, texts, rows, strict=False))
        digests = (hashlib.blake2b(own.encode(), digest_size=6).digest() for own in joined)
        return np.fromiter(map(int.from_bytes, digests), np.int64)


def take_rows(frame: pl.DataFrame, rows: Indices) -> pl.DataFrame:
    return frame[rows] if frame.width else frame


def flatten_lists(lists: pl.Series) -> tuple[Indices, Indices]:
    """Return the values of all the lists, and where each list starts and the last ends."""
    lengths = lists.list.len().to_numpy()
    values = lists.filter(lengths > 0).to_arrow().flatten().to_numpy().astype(np.int64)
    return values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def make_lists(values: Indices, owners: Indices, count: int) -> pl.Series:
    """Return `count` lists. `owners`, which do not fall, say whose each value is."""
    starts = np.searchsorted(owners, np.arange(count + 1)).astype(np.int64)
    return pl.Series(pa.LargeListArray.from_arrays(starts, values.astype(np.int64)))


def group_by_patient(
    identifiers: pl.Series, texts: Texts, labels: Indices, *frames: pl.DataFrame
) -> tuple[Patients, Indices]:
    """Return the records as patients, and the position in the input of each grouped record."""
    grouping, order = Grouping.of(identifiers)
    ordered = (take_rows(frame, order) for frame in frames)
    return Patients(grouping, texts.gather(order), labels[order], *ordered), order

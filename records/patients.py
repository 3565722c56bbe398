"""Records grouped by patient, the unit of privacy."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from .texts import Texts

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
    def of(cls, identifiers: pl.Series) -> tuple["Grouping", Indices]:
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
    """[records, tasks]: a position in the task's code list, or one of the three numbers above."""

    def select(self, records: Indices) -> "Patients":
        """Return only `records`."""
        identifiers = self.grouping.identifiers.gather(self.grouping.owners[records])
        return group_by_patient(identifiers, self.texts.gather(records), self.labels[records])[0]


def group_by_patient(
    identifiers: pl.Series, texts: Texts, labels: Indices
) -> tuple[Patients, Indices]:
    """Return the records as patients, and the position in the input of each grouped record."""
    grouping, order = Grouping.of(identifiers)
    return Patients(grouping, texts.gather(order), labels[order]), order

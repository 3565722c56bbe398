"""The shape of a coder: which codes and words it has weights for.

It follows from noised counts alone, so it is public and the same at every registry.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy.special import ndtri

from ..records.patients import Grouping, Indices
from ..records.targets import add_ancestors
from ..records.words import BUCKETS
from ..study.coders import Transformer
from ..study.frozen import Frozen
from ..study.kinds import FEW_CODES
from ..study.schema import Study
from ..study.tasks import MAX_CODES
from .glossary import Glossary, read_glossaries

MAX_WORD_WEIGHTS = 2**27
FURTHER_RECORD, MOST_FURTHER = 1 / 8, 4
"""The count of patients also counts their records after the first: so heavily, and so many."""

# How many codes that no patient has may be kept by chance, among those with and without wording.
_FALSE_DESCRIBED, _FALSE_UNDESCRIBED = 16.0, 1.0
_CLEAR_WORD = 3.7  # deviations: about 30 of the empty buckets pass
_RAREST_WORD = 0.006

Count = Annotated[float, Field(ge=1e-3, le=1e15)]
Bucket = Annotated[int, Field(ge=0, lt=BUCKETS)]
Frequency = Annotated[float, Field(ge=1e-6, le=1)]


@dataclass(frozen=True)
class Noised:
    """A released sum, with the standard deviation of the noise in each of its coordinates."""

    values: NDArray[np.float64]
    deviation: float


class Weighing(Frozen):
    """How an evaluation weighs records, when a patient may weigh at most one."""

    cap: float = Field(default=1, ge=1, le=100)
    """Each record weighs one over this, or over its patient's number of records if that is more."""
    mean: float = Field(default=1, gt=0, le=1)
    """About what a patient then weighs."""


def describe_patients(grouping: Grouping) -> NDArray[np.float64]:
    """Return each patient's row of the first count."""
    further = np.minimum(grouping.sizes - 1, MOST_FURTHER)
    return np.column_stack([np.ones(len(grouping)), FURTHER_RECORD * further])


def choose_weighing(patients: Noised, held_back: float) -> Weighing:
    """Users count reports, and those of patients with many may be harder, so weigh them alike.

    That thins the evidence, so it is done only as far as there are patients enough.
    """
    count, further = patients.values.clip(min=1e-9)
    extra = max(0, further - 2 * patients.deviation) / FURTHER_RECORD / count
    affordable = math.sqrt(count * held_back) / max(20, patients.deviation)
    cap = float(np.clip(min(1 + 10 * extra, affordable), 1, 100))
    # As if the number of records were geometric.
    return Weighing(cap=cap, mean=min(1, (1 + extra) * (1 - (extra / (1 + extra)) ** cap) / cap))


class Blueprint(Frozen):
    codes: tuple[Annotated[dict[str, Count], Field(min_length=1, max_length=MAX_CODES)], ...]
    """For each task, the codes that have weights of their own, with about how many have each."""
    rare: Count = 1.0
    """How many patients are taken to have any other code."""
    counted: dict[Bucket, Frequency] = {}
    """The words that stand clear of the noise, with about what share of patients has each."""
    described: dict[Bucket, Frequency] = {}
    """The other words of the kept codes' descriptions."""
    weighing: Weighing = Weighing()
    events: dict[Bucket, Frequency] = {}
    """As `counted`, for event codes."""
    means: tuple[Annotated[float, Field(ge=-1, le=1)], ...] = ()
    """Of a table's columns, as `features.place_columns` gives them."""
    hazards: tuple[tuple[Annotated[float, Field(ge=1e-6, le=100)], ...], ...] = ()
    """For each survival task, about the cumulative hazard of each interval."""
    patients: Count = 1.0
    deviation: float = Field(default=0, ge=0, le=1e15)
    """Of the noise in each cell of a study of counts."""

    @model_validator(mode="after")
    def _limit_size(self) -> Self:
        if len(self.words) * sum(map(len, self.codes)) > MAX_WORD_WEIGHTS:
            raise ValueError(f"Words times codes is over {MAX_WORD_WEIGHTS:,}")
        return self

    @property
    def words(self) -> dict[int, float]:
        return self.counted | self.described

    def locate_codes(self, study: Study) -> list[Indices]:
        """Return the kept codes' positions in each task's list."""
        located = []
        for task, codes in zip(study.tasks.values(), self.codes, strict=True):
            if not codes.keys() <= task.code_list.positions.keys():
                raise ValueError("A code is not in its task's list")
            located.append(np.array([task.code_list.positions[code] for code in codes]))
        return located


def draw_blueprint(study: Study, labels: Noised, words: Noised | None) -> Blueprint:
    """Keep the codes and words whose counts stand clear of the noise."""
    rare = math.sqrt(max(labels.deviation, 3) / 8)
    by_task = np.split(labels.values, np.cumsum(study.tallies)[:-1])
    codes, described = [], [np.empty(0, np.int64)]
    for task, counts, glossary in zip(
        study.tasks.values(), by_task, read_glossaries(study), strict=True
    ):
        if not (names := task.code_list.codes):
            continue
        kept = _choose_codes(Noised(counts, labels.deviation), glossary)
        if study.is_composite and len(names) <= FEW_CODES:
            kept = np.arange(len(names))
        kept = np.array(add_ancestors(task, kept))
        codes.append({names[i]: max(float(counts[i]), rare) for i in kept})
        described.append(glossary.profiles[kept].indices)
    if words is None or isinstance(study.model, Transformer):
        return Blueprint(codes=tuple(codes), rare=rare)

    room = MAX_WORD_WEIGHTS // max(1, sum(map(len, codes)))
    clear, shares = choose_tokens(words, min(study.model.words, room))
    others = np.setdiff1d(np.concatenate(described), clear)[: room - len(clear)]
    return Blueprint(
        codes=tuple(codes),
        rare=rare,
        counted={int(word): float(shares[word]) for word in clear},
        described={int(word): float(shares[word]) for word in others},
    )


def choose_tokens(counts: Noised, most: int) -> tuple[Indices, NDArray[np.float64]]:
    """Return the buckets that stand clear of the noise, and what share of patients has each."""
    commonest = np.argsort(-counts.values, kind="stable")[:most]
    clear = commonest[counts.values[commonest] > _CLEAR_WORD * counts.deviation]
    # The commonest are in nearly every record, which gives the counts their scale.
    everyone = max(counts.values[commonest[:5]].mean(), 1e-9)
    shares = (counts.values.clip(min=counts.deviation) / everyone).clip(_RAREST_WORD, 1).round(5)
    return np.sort(clear), shares


def _choose_codes(counts: Noised, glossary: Glossary) -> Indices:
    size, described = len(counts.values), len(glossary.described)
    chances = np.full(size, (_FALSE_UNDESCRIBED if described else _FALSE_DESCRIBED) / size)
    chances[glossary.described] = _FALSE_DESCRIBED / max(described, 1)
    keep = counts.values > np.maximum(-ndtri(chances.clip(max=0.5)) * counts.deviation, 0.5)
    keep[counts.values.argmax()] = True
    return np.flatnonzero(keep)

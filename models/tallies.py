"""The counts that come before training: which a study needs, how long each is, and its bound."""

import math

from ..records.words import BUCKETS
from ..study.kinds import FEW_CODES
from ..study.schema import StudyFile

_USUAL_CODES = 9  # of a record; one with more counts for less


def size_counts(study: StudyFile | None) -> dict[str, int]:
    sizes = {"patients": 2, "words": BUCKETS, "events": BUCKETS}
    if study is None:
        return sizes
    levels = sum(len(own.codes) for own in study.data.levels.values())
    cells = sum(study.tallies)
    return sizes | {"labels": cells, "tables": cells, "means": len(study.data.numeric) + levels}


def count_marks(study: StudyFile) -> int:
    """Return how many labels a patient may mark in full."""
    if study.family != "labels":
        return len(study.tasks)
    return sum(min(size, _USUAL_CODES) for size in study.tallies)


def bound_means(study: StudyFile) -> float:
    return math.sqrt(len(study.data.numeric) / 4 + len(study.data.categorical))


def has_few_labels(study: StudyFile) -> bool:
    return study.family == "survival" or max(study.tallies) <= FEW_CODES

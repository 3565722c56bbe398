"""How well predicted codes agree with labels."""

from typing import TypedDict

import numpy as np

from ..records.patients import INAPPLICABLE, MISSING, Indices


class Agreement(TypedDict):
    """A figure is None where no record has a label."""

    records: int
    accuracy: float | None
    macro_f1: float | None
    micro_f1: float | None


def find_judged(predicted: Indices, labels: Indices) -> np.ndarray:
    """Leave out a missing label, and a record that both rightly screen out."""
    return (labels != MISSING) & ((labels != INAPPLICABLE) | (predicted != INAPPLICABLE))


def compare(predicted: Indices, labels: Indices) -> Agreement:
    """Score one task. Macro-F1 is over the codes that occur in `labels`.

    An unreadable label cannot be predicted, so it counts as wrong.
    """
    known = find_judged(predicted, labels)
    predicted, labels = predicted[known], labels[known]
    if not len(labels):
        return Agreement(records=0, accuracy=None, macro_f1=None, micro_f1=None)
    hits, misses = count_codes(predicted, labels)
    accuracy = float((predicted == labels).mean())
    f1 = float(np.mean(2 * hits / (2 * hits + misses))) if len(hits) else None
    return Agreement(records=len(labels), accuracy=accuracy, macro_f1=f1, micro_f1=accuracy)


def count_codes(predicted: Indices, labels: Indices) -> tuple[np.ndarray, np.ndarray]:
    """Return the hits of each code that occurs in `labels`, and its misses of both kinds."""
    codes, places, occurrences = np.unique(labels, return_inverse=True, return_counts=True)
    ordered = np.sort(predicted)
    guesses = np.searchsorted(ordered, codes, side="right") - np.searchsorted(ordered, codes)
    hits, real = np.bincount(places, weights=predicted == labels), codes != INAPPLICABLE
    return hits[real], (occurrences + guesses - 2 * hits)[real]

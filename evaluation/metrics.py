"""How well predicted codes agree with labels."""

from typing import TypedDict

import numpy as np

from ..records.patients import MISSING, Indices


class Agreement(TypedDict):
    """A figure is None where no record has a label."""

    records: int
    accuracy: float | None
    macro_f1: float | None
    micro_f1: float | None


def compare(predicted: Indices, labels: Indices) -> Agreement:
    """Score one task. Macro-F1 is over the codes that occur in `labels`.

    A missing label is left out. An unreadable one cannot be predicted, so it counts as wrong.
    """
    known = labels != MISSING
    predicted, labels = predicted[known], labels[known]
    if not len(labels):
        return Agreement(records=0, accuracy=None, macro_f1=None, micro_f1=None)
    right = predicted == labels
    codes, places, occurrences = np.unique(labels, return_inverse=True, return_counts=True)
    ordered = np.sort(predicted)
    guesses = np.searchsorted(ordered, codes, side="right") - np.searchsorted(ordered, codes)
    f1 = 2 * np.bincount(places, weights=right) / (occurrences + guesses)
    accuracy = float(right.mean())
    return Agreement(
        records=len(labels), accuracy=accuracy, macro_f1=float(f1.mean()), micro_f1=accuracy
    )

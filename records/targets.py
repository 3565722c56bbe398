"""What each task is to learn or count, from the typed values of a record.

A label is a number: for a class, the code's position; for survival, how follow-up ended; for
counts, the cell; and for several codes, zero. Times and lists of codes are kept beside the labels.
"""

import re
from collections.abc import Callable, Iterable

import numpy as np
import polars as pl

from ..study.codes import BUILT_IN, UnreadableCode, label_key, recoder
from ..study.data import Data
from ..study.kinds import list_ancestors
from ..study.schema import StudyFile
from ..study.tasks import Task
from .cells import Cells, Numbers, says_nothing
from .patients import MISSING, UNREADABLE, Indices

_STATES = {"alive": 0, "censored": 0, "dead": 1, "died": 1, "deceased": 1}
_NO_CODES = "none"


def read_targets(cells: Cells, study: StudyFile) -> tuple[Indices, pl.DataFrame]:
    """Return the labels, as [records, tasks], and the targets."""
    labels, targets = [], []
    for name, task in study.tasks.items():
        own = np.full(len(cells.records), MISSING)  # later events are not yet known
        if task.kind == "class":
            own = cells.read(study.label_columns[name], read_label(task))
        elif name in study.label_columns:
            own, codes = _read_codes(cells, study.label_columns[name], task)
            targets.append(codes.alias(name))
        elif task.kind != "labels":
            own = number_groups(
                study.data,
                task,
                [cells.levels(by, study.data.levels[by]) for by in task.by],
                len(own),
            )
            if task.intervals:
                exits, times = _read_follow_up(cells, task)
                own = np.where((own < 0) | (exits < 0), MISSING, own * task.exits + exits)
                targets.append(pl.Series(name, times))
        labels.append(own)
    return np.stack(labels, axis=1), pl.DataFrame(targets)


def read_label(task: Task) -> Callable[[str], int]:
    codes, recode = task.code_list, recoder(task.recode)
    return lambda typed: MISSING if (c := codes.read(recode(typed))) is None else codes.positions[c]


def number_groups(data: Data, task: Task, positions: list[Indices], count: int) -> Indices:
    """Return the group of `count` records, from their levels. The last column varies fastest."""
    groups = np.zeros(count, np.int64)
    for name, own in zip(task.by, positions, strict=True):
        numbered = groups * len(data.levels[name].codes) + own
        groups = np.where((groups < 0) | (own < 0), MISSING, numbered)
    return groups


def add_ancestors(task: Task, positions: Iterable[int]) -> list[int]:
    codes = task.code_list
    known = {codes.codes[position] for position in positions}
    lines = (list_ancestors(code, task.parents) for code in known)
    return sorted(codes.positions[code] for code in known.union(*lines))


def _read_follow_up(cells: Cells, task: Task) -> tuple[Indices, Numbers]:
    """Interval `j` holds its end. Censoring in it is exit `2j`, and an event `2j + 1`.

    A curve sees no times, so its censored leave at the nearest start of an interval.
    """
    time, event = task.time or "", task.event or ""
    # Follow-up may well go on past the grid.
    times, events = cells.numbers(time, 20 * task.intervals[-1]), cells.read(event, _read_event)
    cells.refuse(time, times < 0, "is a time before follow-up began")
    known = (times >= 0) & (events >= 0)
    times = np.where(known, times, 0)
    exits = np.minimum(2 * np.searchsorted(task.intervals[1:], times) + events, task.exits - 1)
    if task.kind == "kaplan-meier":
        middles = np.add(task.intervals[:-1], task.intervals[1:]) / 2
        exits = np.where(events == 0, 2 * np.searchsorted(middles, times), exits)
    exits[(times >= task.intervals[-1]) & (events == 0)] = task.exits - 1  # followed to the end
    return np.where(known, exits, MISSING), times


def _read_event(typed: str) -> int:
    if says_nothing(typed):
        return MISSING
    if label_key(typed) in _STATES:
        return _STATES[label_key(typed)]
    try:
        return BUILT_IN["yes-no"].read(typed) == "yes"
    except UnreadableCode:
        raise UnreadableCode("is not 1 for an event or 0 for none") from None


def _read_codes(cells: Cells, column: str, task: Task) -> tuple[Indices, pl.Series]:
    """A list has the codes with their ancestors, and `UNREADABLE` for each that is no code."""
    read, typed = read_label(task), cells.typed(column)
    lists, reasons, values = [], {}, typed.unique()
    for value in values:
        known, unknown = [], set()
        for piece in filter(str.strip, re.split(r"[;|\n]", value)):
            try:
                known.append(read(piece))
            except UnreadableCode as error:
                if label_key(piece) != _NO_CODES and not says_nothing(piece):
                    unknown.add(label_key(piece))
                    reasons[value] = f"holds {piece.strip()[:40]!r}, which {error}"
        own = add_ancestors(task, (p for p in known if p >= 0)) + [UNREADABLE] * len(unknown)
        lists.append(own if own or label_key(value) == _NO_CODES else None)
    cells.refuse(column, typed.is_in(list(reasons)), reasons)
    rows = typed.replace_strict(values, range(len(values)), return_dtype=pl.Int64).cast(pl.Int64)
    codes = pl.Series(lists, dtype=pl.List(pl.Int64)).gather(rows)
    # A record of which nothing can be read must not teach that it has no codes.
    unread = (codes.list.max() == UNREADABLE).fill_null(False).to_numpy()
    labels = np.where(codes.is_null().to_numpy(), MISSING, np.where(unread, UNREADABLE, 0))
    return labels, codes.fill_null(pl.lit([], pl.List(pl.Int64)))

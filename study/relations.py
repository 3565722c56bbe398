"""How one task bears on another: a site holds its subsites, and screening comes before all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .schema import StudyFile


class Screen(NamedTuple):
    task: int
    positive: int
    """The position of the label under which the other tasks apply."""


def find_screen(study: StudyFile) -> Screen | None:
    for number, task in enumerate(study.tasks.values()):
        if task.screen is not None:
            return Screen(number, task.code_list.positions[task.code_list.read(task.screen) or ""])
    return None


def find_parents(study: StudyFile) -> dict[int, tuple[int, NDArray[np.int64]]]:
    """For each task whose codes lie within another's, return that task and each code's parent."""
    tasks = list(study.tasks.values())
    parents = {}
    for number, task in enumerate(tasks):
        wider = [i for i, other in enumerate(tasks) if other.codes == task.code_list.within]
        if len(wider) == 1:
            wide = tasks[wider[0]].code_list
            codes = [wide.positions[wide.read(code) or ""] for code in task.code_list.codes]
            parents[number] = wider[0], np.array(codes)
    return parents

"""Looks records up in noised tables, and compares the tables with exact counts."""

import numpy as np
import polars as pl

from ..models.quality import Measures
from ..models.tabulation import Tabulation, estimate_table
from ..records.patients import Patients
from ..records.targets import number_groups
from ..study.names import column_key
from ..study.schema import Study
from .intervals import Proportion
from .yardsticks import name_times

_ROUNDING = 1e-5  # the counts are stored in float32


def look_up(study: Study, tables: Tabulation, inputs: pl.DataFrame, count: int) -> list[pl.Series]:
    """Return the count, or the curve, of the group that each of `count` records is in."""
    columns = []
    for name, task in study.tasks.items():
        levels = [inputs[column_key(by)].fill_null(-1).to_numpy() for by in task.by]
        groups, found = number_groups(study.data, task, levels, count), tables.estimate(name)
        for place, title in enumerate(name_times(name, task.intervals[1:]) or [name]):
            for end, values in zip(("", "_low", "_high"), vars(found).values(), strict=True):
                own = np.append(values[:, place], np.nan)[groups].round(4 if task.intervals else 1)
                columns.append(pl.Series(title + end, own, nan_to_null=True))
    return columns


def compare_tables(study: Study, tables: Tabulation, patients: Patients) -> dict[str, Measures]:
    """This means something only for the very patients who were counted."""
    owners, measures = patients.grouping.owners, {}
    for (name, task), size, cells in zip(
        study.tasks.items(), study.tallies, patients.labels.T, strict=True
    ):
        own = owners[cells >= 0]
        counts = np.bincount(cells[cells >= 0], 1 / np.bincount(own)[own], size)
        exact, found = estimate_table(task, counts.astype(float), 0).values, tables.estimate(name)
        both, slack = np.isfinite(exact + found.values), _ROUNDING * (1 + exact)
        held = int(((found.low <= exact + slack) & (exact - slack <= found.high)).sum())
        measures[name] = Measures(
            patients=len(np.unique(own)),
            records=len(own),
            intervals_held=Proportion(held, int(both.sum()) - held).estimate(),
            mean_error=float(np.abs(exact - found.values)[both].mean()) if both.any() else None,
        )
    return measures

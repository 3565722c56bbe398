"""A record's inputs other than its text, as the columns of one frame. Null is missing.

A numeric column holds its values and a categorical one the positions of its levels, each under its
`column_key`. The names below have a space, which no key has.
"""

import numpy as np
import polars as pl

from ..study.data import Data
from ..study.names import column_key
from .cells import Cells
from .identifiers import normalise, trim_zeros
from .intake import PATIENT

EVENTS = "the events"
"""The buckets of the latest codes, in date order."""
CASE, DAY = "the case", "the day"


def read_inputs(cells: Cells, data: Data) -> pl.DataFrame:
    columns = [
        pl.Series(column_key(name), cells.numbers(name, most), nan_to_null=True)
        for name, (_, most) in data.numeric.items()
    ]
    for name, levels in data.levels.items():
        positions = pl.Series(column_key(name), cells.levels(name, levels))
        columns.append(positions.set(positions < 0, None))
    if cases := data.cases:
        names = cells.records[PATIENT]
        if cases.tumor:
            names = names + " " + trim_zeros(normalise(cells.typed(cases.tumor)))
        columns += [names.alias(CASE), pl.Series(DAY, cells.days(cases.date), nan_to_null=True)]
    return pl.DataFrame(columns)


def describe_inputs(inputs: pl.DataFrame, data: Data) -> dict[str, dict[str, int]]:
    described = {name: {"missing": inputs[column_key(name)].null_count()} for name in data.table}
    for name, (least, most) in data.numeric.items():
        values = inputs[column_key(name)].to_numpy()
        described[name]["outside"] = int(np.sum((values < least) | (values > most)))
    if data.events:
        described[data.events.pairs[0][0]] = {
            "missing": int((inputs[EVENTS].list.len() == 0).sum())
        }
    if data.cases:
        described[data.cases.date] = {"missing": inputs[DAY].null_count()}
    return described

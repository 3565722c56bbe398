"""Reads the inputs of records that are to be predicted for."""

from dataclasses import dataclass

import polars as pl

from ..study.data import Data
from ..study.names import column_key
from ..study.pieces import Rejection
from .cells import Cells
from .events import Histories
from .identifiers import names_nobody, normalise
from .inputs import read_inputs
from .intake import FILE, PATIENT, ROW
from .reading import require_columns


@dataclass(frozen=True)
class Unlabelled:
    """Each has a row for each record, in order. A patient's events make one record."""

    texts: pl.Series
    inputs: pl.DataFrame
    identifiers: pl.DataFrame
    rejected: list[Rejection]


def list_required(data: Data) -> list[str]:
    """Without an index date, a prediction reads every event."""
    inputs = [name for name in data.inputs if not data.events or name != data.events.index]
    return [data.patient, *inputs] if data.events or data.cases else inputs


def read_unlabelled(
    table: pl.DataFrame, data: Data, identifiers: pl.DataFrame, source: object
) -> Unlabelled:
    """`table` has columns of any type under a study's names, and may have `FILE` and `ROW`."""
    count, marks = len(table), [name for name in (FILE, ROW) if name in table]
    typed = {column_key(own.name): own.cast(pl.String).fill_null("") for own in table.drop(marks)}
    require_columns(source, list_required(data), typed)
    blank, numbers = pl.repeat("", count, eager=True), pl.int_range(1, count + 1, eager=True)
    named = normalise(typed.get(column_key(data.patient), blank))
    records = pl.DataFrame(
        {key: typed.get(key, blank) for key in map(column_key, data.inputs)}
        | {
            PATIENT: named.zip_with(~names_nobody(named), " " + numbers.cast(pl.String)),
            FILE: table.get_column(FILE, default=blank + str(source)),
            ROW: table.get_column(ROW, default=numbers),
        }
    )
    cells = Cells(records, [])
    texts, inputs = cells.typed(data.text) if data.text else blank, read_inputs(cells, data)
    if data.events:
        histories = Histories(cells, data.events, predicting=True)
        rows, has_text = histories.choose_texts(texts.str.contains(r"\S").to_numpy())
        texts = texts.gather(rows).set(pl.Series(~has_text), "")
        inputs, identifiers = histories.join_inputs(inputs), histories.join_traits(identifiers)
    return Unlabelled(texts, inputs, identifiers, cells.rejected)

"""Codes new reports with a trained model."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from ..models.corpus import Corpus
from ..models.design import Coder
from ..models.saved import Model
from ..records.filling import choose_items, fill_items
from ..records.mapping import Mapping
from ..records.patients import Indices
from ..records.sources import Files, Source, as_source
from ..records.writing import require_table_name, write_table
from ..study.errors import EpsiloError
from ..study.files import format_suffix
from ..study.names import column_key

_IDENTIFIERS = ("record", "tumor", "accession")

_logger = logging.getLogger(__name__)


@torch.no_grad()
def choose_codes(coder: Coder, corpus: Corpus) -> tuple[Indices, NDArray[np.float64]]:
    """Return the likeliest codes' positions and their probabilities, both [records, tasks]."""
    shape = len(corpus.texts), len(coder.sizes)
    codes, chances = np.zeros(shape, dtype=np.int64), np.zeros(shape)
    for records, by_task in coder.score(corpus):
        for task, scores in enumerate(by_task):
            best = scores.logits.softmax(dim=1).max(dim=1, keepdim=True)
            codes[records, task] = scores.codes.gather(1, best.indices)[:, 0].cpu().numpy()
            chances[records, task] = best.values[:, 0].cpu().numpy()
    return codes, chances


def predict(model: Model, texts: Iterable[str | None]) -> pl.DataFrame:
    """Return one row for each text: each task's code, `TASK_confidence` and `TASK_status`.

    A text with no words gets no code. Every status is `review`: no confidence is known to be safe.
    """
    if isinstance(texts, str):
        raise EpsiloError("Give a list of texts, even for one report.")
    corpus = Corpus(model.study, pl.Series(values=texts, dtype=pl.String).fill_null(""))
    codes, chances = choose_codes(model.coder, corpus)
    wordless = np.flatnonzero(np.diff(corpus.words.starts) == 0)
    columns = []
    for number, (name, task) in enumerate(model.study.tasks.items()):
        spelled = pl.Series(name, task.code_list.codes).gather(codes[:, number])
        confidence = pl.Series(f"{name}_confidence", chances[:, number].round(4))
        columns += [
            spelled.scatter(wordless, None),
            confidence.scatter(wordless, None),
            pl.repeat("review", len(codes), eager=True).alias(f"{name}_status"),
        ]
    return pl.DataFrame(columns)


def predict_file(model: Model, files: Files, out: str | Path, *, replace: bool = False) -> int:
    """Write the identifiers and codes of each record in `files`, in order. Return how many.

    An `out` that ends in `.xml` is a copy of one NAACCR XML file with the codes filled in. An
    item that has a value keeps it, unless `replace`.
    """
    source, out = as_source(files), Path(out)
    if out.exists() and any(path.exists() and out.samefile(path) for path in source.files):
        raise EpsiloError(f"{out}: This is a file of reports. Choose another name for the codes.")
    if format_suffix(out) != ".xml":
        require_table_name(out)
        write_table([coded := _code_records(model, source)], out)
        return len(coded)
    if [format_suffix(path) for path in source.files] != [".xml"]:
        raise EpsiloError(f"{out}: XML is a copy of one NAACCR XML file. Give one, or write .csv.")
    items = choose_items(model.study, source.mapping or Mapping(), out)
    coded = _code_records(model, source).select(**items)
    if kept := fill_items(source.files[0], out, coded.iter_rows(named=True), replace=replace):
        _logger.warning(f"{kept:,} items keep the values they had. --replace-codes changes them.")
    return len(coded)


def _code_records(model: Model, source: Source) -> pl.DataFrame:
    """The codes of a million records fit in memory, though their texts may not."""
    data, pieces = model.study.data, []
    taken = {column_key(name) for name in (*model.study.tasks, data.text)}
    identifiers = {column_key(name): name for name in (data.patient, *_IDENTIFIERS)}
    names = [name for key, name in identifiers.items() if key not in taken]
    for table in source.read([data.text], names, training=False):
        kept = [table.columns[name] for name in names if name in table.columns]
        if len(source.files) > 1 and "file" not in {*taken, *identifiers}:
            kept.append(pl.repeat(table.name, len(table.rows), eager=True).alias("file"))
        pieces.append(pl.DataFrame([*kept, *predict(model, table.columns[data.text])]))
        for rejection in table.rejected:
            _logger.warning(rejection)
    coded = pl.concat(pieces, how="diagonal")
    source.warn_of_skipped()
    if uncoded := coded[next(iter(model.study.tasks))].null_count():
        _logger.warning(f"{uncoded:,} records have no words under {data.text!r}, and so no codes.")
    first = [name for name in names if name in coded]
    return coded.select(*first, pl.exclude(first))

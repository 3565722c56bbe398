"""Codes new reports with a trained model."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from ..models.corpus import Corpus
from ..models.design import Coder
from ..models.saved import Model
from ..records.patients import Indices
from ..records.writing import write_table
from ..study.errors import EpsiloError
from ..study.tables import read_table

_IDENTIFIERS = ("record", "tumor")
_ROWS_AT_ONCE = 20_000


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


def predict_file(
    model: Model,
    source: str | Path,
    out: str | Path,
    *,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> int:
    """Write the identifiers and codes of each record in `source`, in order. Return how many."""
    source, out, data = Path(source), Path(out), model.study.data
    taken = {*model.study.tasks, data.text}
    identifiers = [name for name in (data.patient, *_IDENTIFIERS) if name not in taken]
    table = read_table(source, [data.text], identifiers).columns
    if out.exists() and out.samefile(source):
        raise EpsiloError(f"{out}: This is the file of reports. Choose another name for the codes.")

    def pieces() -> Iterator[pl.DataFrame]:
        for start in range(0, max(1, len(table)), _ROWS_AT_ONCE):
            piece = table.slice(start, _ROWS_AT_ONCE)
            kept = [column for column in piece if column.name != data.text]
            yield pl.DataFrame([*kept, *predict(model, piece[data.text])])
            progress(start + len(piece), len(table))

    write_table(pieces(), out)
    return len(table)

"""A page that shows a registrar the words behind each code.

A word's weight is how far the code's log odds fall when the report is read again without it. That
holds for any coder, and tells what the model did, not what it might have done.
"""

import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
import polars as pl
import torch

from ..models.corpus import Corpus
from ..models.saved import Model
from ..records.drafts import replacing
from ..records.masking import normalise_texts
from ..records.sources import Progress
from ..records.words import hash_words
from .intervals import Numbers

EXPLAINED = 100

_WORD = re.compile(r"(\[masked\]|[^\W_]+)")
_LONGEST = 50_000  # characters of a report that are weighed
_PROBES = 400  # past that many distinct words, neighbours are left out together
_MARKED = 6  # distinct words for each task
_FAINTEST = 0.2  # of the weightiest


@dataclass(frozen=True)
class _Span:
    text: str
    task: int | None = None
    """The one to which this word matters most."""
    tasks: tuple[str, ...] = ()


def write_explanations(
    model: Model,
    texts: pl.Series,
    coded: pl.DataFrame,
    identifiers: list[str],
    out: Path,
    progress: Progress = lambda what, done, total: None,
) -> None:
    """`coded` has the predictions for `texts`, which are shown as the model reads them."""
    reports = []
    for number, (text, row) in enumerate(
        zip(normalise_texts(texts), coded.iter_rows(named=True), strict=True)
    ):
        progress("Explaining", number, len(texts))
        title = ", ".join(f"{name} {row[name]}" for name in identifiers if row[name])
        spans, words = _highlight(model, text, row)
        reports.append({"title": title, "row": row, "spans": spans, "words": words})
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = (files(__package__ or "") / "explanation.html.jinja").read_text(encoding="utf-8")
    page = environment.from_string(template).render(model=model, reports=reports)
    with replacing(out) as draft:
        draft.touch(0o600)
        draft.write_text(page, encoding="utf-8")


def _highlight(model: Model, text: str, row: dict) -> tuple[list[_Span], list[list[str]]]:
    """Return the text in spans, and each task's weightiest words."""
    names, pieces = list(model.study.tasks), _WORD.split(text[:_LONGEST])
    words = pieces[1::2]
    hashed = hash_words(pl.Series(words, dtype=pl.String))
    stems = np.pad(hashed.ids, (0, 1), constant_values=-1)[hashed.starts[:-1]].tolist()
    places = {stem: place for place, stem in enumerate(dict.fromkeys(stems))}
    probes = np.array([places[s] * min(_PROBES, len(places)) // len(places) for s in stems], int)
    weights = _weigh(model, pieces, probes, row)
    strongest = np.sort(weights, axis=0)[-_MARKED:]
    weights[weights < np.maximum(strongest[0], _FAINTEST * strongest[-1])] = 0
    weights /= np.maximum(strongest[-1], 1e-9)

    spans = [_Span(pieces[0])]
    for word, gap, own in zip(words, pieces[2::2], weights[probes], strict=True):
        marked = tuple(name for name, weight in zip(names, own, strict=True) if weight > 0)
        spans += [_Span(word, int(own.argmax()) if marked else None, marked), _Span(gap)]
    firsts = dict(zip(probes[::-1].tolist(), words[::-1], strict=True))
    by_task = [
        [firsts[p].lower() for p in np.argsort(-own)[:_MARKED] if own[p] > 0] for own in weights.T
    ]
    return [*spans, _Span(text[_LONGEST:])], by_task


@torch.no_grad()
def _weigh(model: Model, pieces: list[str], probes: np.ndarray, row: dict) -> Numbers:
    """Return [probes + 1, tasks]. The last probe leaves nothing out."""
    variants, parts = [], np.array(pieces, dtype=object)
    for probe in range(probes.max(initial=-1) + 2):
        kept = np.ones(len(parts), dtype=bool)
        kept[1::2] = probes != probe
        variants.append("".join(parts[kept]))
    corpus = Corpus(model.study, pl.Series(variants))
    weights = np.zeros((len(variants), len(model.study.tasks)))
    by_task = model.coder.score(corpus, np.arange(len(variants)))
    for number, (name, task) in enumerate(model.study.tasks.items()):
        if row[name] is not None:
            scores = by_task[number]
            own = scores.codes == task.code_list.positions[row[name]]
            odds = [scores.logits.masked_fill(mask, -1e3).logsumexp(dim=1) for mask in (~own, own)]
            lead = (odds[0] - odds[1]).clamp(min=-10).nan_to_num().cpu().numpy()
            weights[:, number] = (lead[-1] - lead).clip(min=0)
    return weights

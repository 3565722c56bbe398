"""Turns a coder's scores into the codes that it stands by, and compares them with labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..models.corpus import Corpus
from ..models.design import Coder
from ..models.glossary import NO_CODE
from ..models.scores import Scores
from ..models.seating import seat
from ..records.patients import INAPPLICABLE, Grouping, Indices
from ..study.errors import EpsiloError
from ..study.relations import find_parents, find_screen
from ..study.schema import StudyFile
from .metrics import find_judged

RUNNERS_UP = 2

_RECORDS_AT_ONCE = 1024


@dataclass(frozen=True)
class Choices:
    codes: Indices
    """[records, tasks]: a position in the list, `INAPPLICABLE`, or `NO_CODE` with no words."""
    chances: NDArray[np.float64]
    """[records, fields]: the coder's own probability. It is zero where there is no code."""
    runners_up: Indices
    """[records, tasks, RUNNERS_UP]"""
    declined: NDArray[np.bool_]
    """[records, tasks]: whether an abstaining class is likelier than any code."""

    def judge(self, labels: Indices) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return, as [records, fields], which have anything to be judged on, and which are right.

        A cancer code for a benign report is wrong. All together, a record needs every label, and
        one that is rightly screened out is left out, or the benign alone could meet the target.
        """
        counted, agrees = find_judged(self.codes, labels), self.codes == labels
        if labels.shape[1] > 1:
            whole = counted.all(axis=1)
            counted = np.column_stack([counted, whole])
            agrees = np.column_stack([agrees, agrees.all(axis=1)])
        return counted, agrees & counted


def require_classes(study: StudyFile) -> None:
    if study.family != "class":
        raise EpsiloError(
            f"{study.name} is a study of {study.family}. Thresholds and gates are for tasks "
            "that give one code. Measure it with `epsilo evaluate`, and promote it with --force."
        )


def require_reports(study: StudyFile, what: str) -> None:
    if study.is_composite or study.family != "class" or study.data.cases:
        raise EpsiloError(
            f"{what} is for a model that codes single reports, which {study.name} is not. Use "
            "`epsilo predict` with a table as --out, or `epsilo evaluate`."
        )


@torch.no_grad()
def choose(
    coder: Coder, corpus: Corpus, records: Indices | None = None, *, apart: Grouping | None = None
) -> Choices:
    """`apart` says whose the records are, and keeps a patient's choices their own to the last bit.

    A release needs that, since weights could be chosen so that rounding decides every code.
    """
    study = corpus.study
    require_classes(study)
    records = np.arange(len(corpus.texts)) if records is None else records
    parents, device = find_parents(study), next(coder.parameters()).device
    holders = {task: torch.from_numpy(own).to(device) for task, (_, own) in parents.items()}
    shape = len(records) + 1, len(study.tasks)  # empty seats write to the last row
    ranked, chances = np.zeros((*shape, 1 + RUNNERS_UP), np.int64), np.zeros(shape)
    declined = np.zeros(shape, bool)
    for rows in _queue(len(records)) if apart is None else _seat(apart, records):
        scores = coder.score(
            corpus, records[np.where(rows < 0, rows.max(), rows)], apart=apart is not None
        )
        for task in sorted(range(len(scores)), key=lambda task: task in parents):
            allowed = None
            if task in parents:
                chosen = torch.from_numpy(ranked[rows, parents[task][0], :1]).to(device)
                allowed = holders[task][scores[task].codes] == chosen
            found = (part.cpu().numpy() for part in _rank(scores[task], allowed))
            ranked[rows, task], chances[rows, task], declined[rows, task] = found
    codes, chances = ranked[:-1, :, 0], chances[:-1]
    for task, (parent, holder) in parents.items():
        # With no weights for any of a site's subsites, give its last, which is the unspecified one.
        lasts = np.searchsorted(holder, codes[:, parent], side="right") - 1
        codes[:, task] = np.where(codes[:, task] == NO_CODE, lasts, codes[:, task])
    wordless = corpus.find_wordless(records)
    chances = _screen(study, ranked[:-1], chances)
    ranked[:-1][wordless], chances[wordless] = NO_CODE, 0
    return Choices(codes, chances, ranked[:-1, :, 1:], declined[:-1])


def _queue(count: int) -> Iterator[Indices]:
    for start in range(0, count, _RECORDS_AT_ONCE):
        yield np.arange(start, min(start + _RECORDS_AT_ONCE, count))


def _seat(grouping: Grouping, records: Indices) -> Indices:
    owners = grouping.owners[records]
    return seat(grouping.identifiers.gather(owners), records - grouping.starts[owners])


def _rank(scores: Scores, allowed: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best allowed code and then the runners-up, its chance, and whether to decline."""
    logits = scores.logits.double()
    extra = logits[:, :0] if scores.abstention is None else scores.abstention.logit[:, None]
    everything = torch.cat([logits, extra.double()], dim=1).softmax(dim=1).nan_to_num_()
    chances, abstaining = everything.split([logits.shape[1], extra.shape[1]], dim=1)
    # Room for the runners-up, which a short list may not fill.
    codes = nn.functional.pad(scores.codes, (0, RUNNERS_UP), value=NO_CODE)
    chances = nn.functional.pad(chances, (0, RUNNERS_UP)).masked_fill_(codes == NO_CODE, -1)
    open_to = chances if allowed is None else chances[:, :-RUNNERS_UP].masked_fill(~allowed, -1)
    chance, best = open_to.max(dim=1, keepdim=True)
    chosen = torch.where(chance < 0, NO_CODE, codes.gather(1, best))
    others = chances.masked_fill_(codes == chosen, -2).topk(RUNNERS_UP, dim=1).indices
    ranked = torch.cat([chosen, codes.gather(1, others)], dim=1)
    return ranked, chance[:, 0].clamp(min=0), (abstaining > chance).any(dim=1)


def _screen(study: StudyFile, ranked: Indices, chances: NDArray) -> NDArray[np.float64]:
    """Take the codes from records that are screened out, and return every field's chances."""
    together = np.multiply.accumulate(chances, axis=1)[:, -1]
    if screen := find_screen(study):
        own = chances[:, screen.task]
        out = ranked[:, screen.task, 0] != screen.positive
        others = np.arange(chances.shape[1]) != screen.task
        ranked[out[:, None] & others] = INAPPLICABLE
        chances = np.where(others, chances * np.where(out, 0, own)[:, None], chances)
        together = np.where(out, 0, together)
    return np.column_stack([chances, together]) if chances.shape[1] > 1 else chances

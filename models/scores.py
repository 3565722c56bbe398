"""What a coder says about one task, and the loss that it is trained on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..records.patients import Indices

Loss = Callable[[Tensor, Indices], Tensor]
"""Takes what a model made of some records, and returns their losses. With no label, it is zero."""

FIRST_PENALTY = 5.0


class Abstention(NamedTuple):
    """The extra class of a deep abstaining classifier (Thulasidasan and others, 2019)."""

    logit: Tensor
    """[records]"""
    penalty: Tensor


class Scores(NamedTuple):
    codes: Tensor
    """[records, candidates]: positions in the task's code list. Each appears once in a row."""
    logits: Tensor
    """[records, candidates]"""
    abstention: Abstention | None = None

    def mark(self, labels: Tensor) -> Tensor:
        """Return [records, candidates], true at each record's label if that is a candidate."""
        return (self.codes == labels[:, None]) & (labels[:, None] >= 0)

    def lead(self) -> Tensor:
        """Return the log odds of the codes together against the abstaining class."""
        assert self.abstention is not None
        return self.logits.logsumexp(dim=1) - self.abstention.logit

    def loss(self, labels: Tensor) -> Tensor:
        """Return each record's. A label that is missing, or is no candidate, adds nothing."""
        marks = self.mark(labels)
        surprise = self._surprise(marks)
        if self.abstention is None:
            return surprise
        lead = self.lead()
        price = -self.abstention.penalty * nn.functional.logsigmoid(lead)
        return torch.where(marks.any(dim=1), lead.sigmoid() * surprise + price, 0)

    def residuals(self, labels: Tensor) -> Tensor:
        """Return the gradient of `loss` with respect to the logits, the abstaining one last."""
        marks = self.mark(labels)
        labelled = marks.any(dim=1, keepdim=True)
        chances = self.logits.softmax(dim=1).mul_(labelled)
        if self.abstention is None:
            return chances.sub_(marks.to(chances.dtype))
        kept = self.lead().sigmoid()[:, None]
        of_lead = (1 - kept) * (kept * self._surprise(marks)[:, None] - self.abstention.penalty)
        of_codes = chances * (kept + of_lead) - kept * marks
        return torch.cat([of_codes, -of_lead * labelled], dim=1)

    def _surprise(self, marks: Tensor) -> Tensor:
        return -torch.where(marks, self.logits.log_softmax(dim=1), 0).sum(dim=1)


def total_loss(scores: list[Scores], labels: Tensor) -> Tensor:
    """Return each record's loss, summed over the tasks of `labels` [records, tasks]."""
    return torch.stack([task.loss(own) for task, own in zip(scores, labels.T, strict=True)]).sum(0)


def teach_codes(classify: Callable[[Tensor], list[Scores]], labels: Indices) -> Loss:
    return lambda vectors, records: total_loss(
        classify(vectors), torch.from_numpy(labels[records]).to(vectors.device)
    )


def new_penalties(count: int) -> nn.Parameter | None:
    """Return the price of abstaining in `count` tasks, or None if no task has that class.

    A coder makes them its first weights, so that they travel with the others. They have no
    gradient: the coordinator sets them.
    """
    return nn.Parameter(torch.full((count,), FIRST_PENALTY)) if count else None


def let_abstain(scores: list[Scores], logits: Tensor, penalties: Tensor | None) -> list[Scores]:
    """Give each task its column of `logits`."""
    if penalties is None:
        return scores
    return [
        task._replace(abstention=Abstention(logit, penalty))
        for task, logit, penalty in zip(scores, logits.T, penalties.detach(), strict=True)
    ]

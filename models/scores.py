"""What a coder says about one task, and the loss that it is trained on."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scores(NamedTuple):
    codes: Tensor
    """[records, candidates]: positions in the task's code list. Each appears once in a row."""
    logits: Tensor
    """[records, candidates]"""

    def mark(self, labels: Tensor) -> Tensor:
        """Return [records, candidates], true at each record's label if that is a candidate."""
        return (self.codes == labels[:, None]) & (labels[:, None] >= 0)

    def residuals(self, labels: Tensor) -> Tensor:
        """Return the gradient of `cross_entropy` with respect to the logits."""
        marks = self.mark(labels).to(self.logits.dtype)
        return self.logits.softmax(dim=1).mul_(marks.sum(dim=1, keepdim=True)).sub_(marks)


def cross_entropy(scores: list[Scores], labels: Tensor) -> Tensor:
    """Return each record's loss, summed over the tasks of `labels` [records, tasks].

    A label that is missing, or is no candidate, adds nothing.
    """
    losses = [
        -torch.where(task.mark(column), task.logits.log_softmax(dim=1), 0).sum(dim=1)
        for task, column in zip(scores, labels.T, strict=True)
    ]
    return torch.stack(losses).sum(dim=0)

"""One head for each task: which outputs it has, where they start, and a record's loss."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.special import log_expit, logit
from torch import Tensor, nn

from ..records.cells import Numbers
from ..records.patients import Indices, Patients, flatten_lists
from ..study.kinds import list_ancestors
from ..study.schema import Study
from ..study.tasks import Task
from .blueprint import Blueprint
from .scores import Loss, Scores

_LARGEST_LOG_HAZARD = 30.0


@dataclass(frozen=True)
class Head:
    name: str
    number: int
    task: Task
    start: Numbers
    """Each output, for the average record, before training."""

    @property
    def scored(self) -> Indices:
        """The outputs that depend on the record."""
        return np.arange(len(self.start))

    @property
    def biased(self) -> Indices:
        return np.arange(len(self.start))

    def teach(self, patients: Patients) -> Loss:
        raise NotImplementedError


@dataclass(frozen=True)
class ClassHead(Head):
    """A logit for each kept code."""

    kept: Indices

    def score(self, outputs: Tensor) -> Scores:
        codes = torch.from_numpy(self.kept).to(outputs.device)
        return Scores(codes.expand(len(outputs), -1), outputs)

    def teach(self, patients: Patients) -> Loss:
        labels = patients.labels[:, self.number]
        return lambda outputs, records: self.score(outputs).loss(
            torch.from_numpy(labels[records]).to(outputs.device)
        )


@dataclass(frozen=True)
class SurvivalHead(Head):
    """Proportional hazards that are constant within each interval of a public grid.

    The outputs are the log of the record's relative hazard, and of each interval's cumulative
    baseline hazard. Unlike Cox's, this likelihood has a term for each patient alone.
    """

    @property
    def scored(self) -> Indices:
        return np.arange(1)

    @property
    def biased(self) -> Indices:
        return np.arange(1, len(self.start))

    def teach(self, patients: Patients) -> Loss:
        exits, times = patients.labels[:, self.number], patients.targets[self.name].to_numpy()
        edges = np.array(self.task.intervals)

        def loss(outputs: Tensor, records: Indices) -> Tensor:
            own = exits[records, None]
            exposed = ((times[records, None] - edges[:-1]) / np.diff(edges)).clip(0, 1) * (own >= 0)
            ended = own == 2 * np.arange(len(edges) - 1) + 1
            hazards = self._add(outputs).clamp(max=_LARGEST_LOG_HAZARD)
            return (
                outputs.new_tensor(exposed) * hazards.exp() - outputs.new_tensor(ended) * hazards
            ).sum(1)

        return loss

    def survive(self, outputs: Tensor) -> Tensor:
        """Return the chance of no event by the end of each interval."""
        return self._add(outputs).exp().cumsum(dim=1).neg().exp()

    def _add(self, outputs: Tensor) -> Tensor:
        return outputs[:, :1] + outputs[:, 1:]


@dataclass(frozen=True)
class LabelsHead(Head):
    """For each kept code, the log odds that a record has it, if it has the code's parent."""

    kept: Indices
    parents: Indices
    """Places among the kept codes, or -1."""
    levels: list[Indices]
    """The places of the codes that have no parent, then of their children, and so on."""

    def teach(self, patients: Patients) -> Loss:
        labelled = patients.labels[:, self.number] >= 0
        lists = mark_codes(self.task, *flatten_lists(patients.targets[self.name]))[:, self.kept]

        def loss(outputs: Tensor, records: Indices) -> Tensor:
            truths = lists[records].toarray()
            counts = (truths[:, self.parents] | (self.parents < 0)) & labelled[records, None]
            surprises = nn.functional.softplus(outputs * outputs.new_tensor(1 - 2.0 * truths))
            return (surprises * outputs.new_tensor(counts)).sum(dim=1)

        return loss

    def log_chances(self, outputs: Numbers) -> Numbers:
        """No code is likelier than its parent, so no threshold can take one without it."""
        chances = log_expit(outputs)
        for level in self.levels[1:]:
            chances[:, level] += chances[:, self.parents[level]]
        return chances


def mark_codes(task: Task, codes: Indices, starts: Indices) -> csr_array:
    """Return [records, all of the task's codes], from each record's list."""
    owners, known = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), codes >= 0
    marks = np.ones(known.sum(), bool), (owners[known], codes[known])
    return csr_array(marks, (len(starts) - 1, len(task.code_list.codes)))


def build_heads(study: Study, blueprint: Blueprint) -> list[Head]:
    """Raises `ValueError` if the blueprint is not of this study."""
    tasks = [(name, number, task) for number, (name, task) in enumerate(study.tasks.items())]
    if study.family == "survival":
        if [len(own) + 1 for own in blueprint.hazards] != [len(t.intervals) for *_, t in tasks]:
            raise ValueError("The hazards are not those of the study's intervals")
        hazards = zip(tasks, blueprint.hazards, strict=True)
        return [SurvivalHead(*task, np.append(0, np.log(own))) for task, own in hazards]
    coded = zip(tasks, blueprint.codes, blueprint.locate_codes(study), strict=True)
    if study.family == "class":
        return [ClassHead(*task, np.log(list(own.values())), kept) for task, own, kept in coded]
    return [_build_labels(*task, own, kept, blueprint.patients) for task, own, kept in coded]


def _build_labels(
    name: str, number: int, task: Task, counts: dict[str, float], kept: Indices, patients: float
) -> LabelsHead:
    places = {code: place for place, code in enumerate(counts)}
    if any(task.parents.get(code, code) not in places for code in counts):
        raise ValueError("A code is kept without its parent")
    parents = np.array([places[task.parents[c]] if c in task.parents else -1 for c in counts])
    depths = np.array([len(list_ancestors(code, task.parents)) for code in counts])
    own = np.array(list(counts.values()))
    start = logit((own / np.append(own, patients)[parents]).clip(1e-4, 0.95))
    levels = [np.flatnonzero(depths == depth) for depth in range(depths.max() + 1)]
    return LabelsHead(name, number, task, start, kept, parents, levels)

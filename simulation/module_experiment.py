"""A researcher's own PyTorch module, as a sweep trains and scores it."""

from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..client.holdings import Holdings
from ..evaluation.metrics import compare
from ..models.blueprint import Noised
from ..models.design import GENERAL_PACE, Design, seeded
from ..models.weights import load_weights, read_weights
from ..privacy.clipping import ClippedSum
from ..privacy.counts import count_patients
from ..privacy.gradients import Backward, Examples, Loss, RecordGradients, collate, shape_of
from ..privacy.plan import Plan, Statistic
from ..privacy.randomness import Keys
from ..privacy.vetting import vet
from ..records.drafts import replacing
from ..records.patients import Grouping, Indices
from ..study.schema import Privacy, Training
from .dealing import Dealt
from .experiment import Memo
from .outline import Figures, Score
from .scenarios import Population
from .virtual import Trained

_PROBES = 7
_RECORDS_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True)
class Task:
    make_model: Callable[[], nn.Module]
    loss: Loss
    train: Dataset
    test: Dataset
    population: Population
    order: Indices
    """The place in `train` of each of the population's records."""
    seed: int
    _backwards: Memo = field(default_factory=Memo)

    @property
    def probes(self) -> Indices:
        return np.linspace(0, len(self.order) - 1, _PROBES).astype(np.int64)

    def make(self, device: torch.device) -> nn.Module:
        """What is not trained must be the same wherever the model is made."""
        with seeded(self.seed):
            return self.make_model().to(device)

    def backward(self, device: torch.device) -> Backward:
        with seeded(self.seed):
            check = partial(vet, loss=self.loss, examples=self.train, records=self.probes)
            return self._backwards.recall(device, lambda: check(self.make(device)))


@dataclass(frozen=True)
class _Picked:
    """Some of a data set's inputs, with some of its targets."""

    dataset: Dataset
    inputs: list[int]
    targets: list[int]

    def __getitem__(self, record: int, /) -> tuple[Any, Any]:
        own, other = self.inputs[record], self.targets[record]
        return self.dataset[own] if own == other else (self.dataset[own][0], self.dataset[other][1])


@dataclass(frozen=True)
class _Examples:
    """One registry's part of the training set."""

    grouping: Grouping
    examples: Examples
    device: torch.device
    source: RecordGradients

    def count(self, statistic: Statistic) -> ClippedSum:
        return count_patients(self.grouping)

    def gradients(self, blueprint: str, keys: Keys) -> RecordGradients:
        return self.source

    def appraise(self, statistic: Statistic, blueprint: str, keys: Keys) -> ClippedSum:
        raise ValueError("Only a study's coder is evaluated privately")


@dataclass(frozen=True, kw_only=True)
class ModuleExperiment:
    task: Task
    training: Training
    privacy: Privacy
    plan: Plan
    fingerprint: str
    study: None = None

    @property
    def populations(self) -> tuple[Population, None]:
        return self.task.population, None

    def hold(self, records: Indices, labelled_as: Indices, device: torch.device) -> _Examples:
        task, everyone = self.task, self.task.population.grouping
        grouping, order = Grouping.of(everyone.identifiers.gather(everyone.owners[records]))
        places = (task.order[own[order]].tolist() for own in (records, labelled_as))
        examples = _Picked(task.train, *places)
        source = RecordGradients(task.backward(device), examples, grouping)
        return _Examples(grouping, examples, device, source)

    def design(self, counts: Mapping[str, Noised], *, seed: int) -> Design:
        with seeded(seed):
            return Design("", read_weights(self.task.make_model()), GENERAL_PACE)

    @torch.no_grad()
    def conclude(
        self,
        trained: Trained,
        registries: Mapping[str, Holdings],
        testing: Dealt,
        device: torch.device,
        folder: Path | None,
    ) -> list[Score]:
        """Give the mean loss, and accuracy too if the model scores classes."""
        model, test, losses, pairs = self._load(trained, device), self.task.test, [], []
        if folder is not None:
            _save(model, folder)
        for outputs, targets in _apply(model, test, np.arange(len(cast(Sized, test)))):
            losses.append(self.task.loss(outputs, targets))
            if _classifies(outputs, targets):
                pairs.append(torch.stack([outputs.argmax(dim=1), targets]).cpu())
        figures = cast(Figures, compare(*torch.cat(pairs, dim=1).numpy()) if pairs else {})
        loss = torch.cat(losses).mean().item()
        return [Score(registry=None, task="target", figures=figures | {"loss": loss})]

    @torch.no_grad()
    def losses(self, trained: Trained, holdings: Holdings, records: Indices) -> NDArray[np.float64]:
        held = cast(_Examples, holdings)
        batches = _apply(self._load(trained, held.device), held.examples, records)
        return torch.cat([self.task.loss(*batch) for batch in batches]).double().cpu().numpy()

    def _load(self, trained: Trained, device: torch.device) -> nn.Module:
        load_weights(model := self.task.make(device), trained.weights)
        return model.eval()


def _apply(model: nn.Module, examples: Examples, records: Indices) -> Iterator[tuple[Any, Any]]:
    """Yield the outputs and targets of `records`, a batch at a time."""
    size = _RECORDS_AT_ONCE if shape_of(examples, records) else 1
    for batch in np.split(records, range(size, len(records), size)):
        inputs, targets = collate(examples, batch, model)
        yield model(inputs), targets


def _save(model: nn.Module, folder: Path) -> None:
    note = {"guarantee": "none: the noise of a simulation follows from a seed"}
    with replacing(folder) as draft:
        draft.mkdir()
        safetensors.torch.save_model(model, str(draft / "model.safetensors"), note)


def _classifies(outputs: object, targets: object) -> bool:
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return False
    return (
        outputs.ndim == 2
        and outputs.shape[1] > 1 == targets.ndim
        and not targets.is_floating_point()
    )

"""Maps epsilon to accuracy for a researcher's own PyTorch module."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import polars as pl
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from ..client.holdings import Holdings
from ..evaluation.metrics import compare
from ..models.blueprint import Noised
from ..models.design import GENERAL_PACE, Design, seeded
from ..models.weights import choose_device, load_weights, read_weights
from ..privacy.calibration import PATIENTS, calibrate
from ..privacy.clipping import ClippedSum
from ..privacy.counts import count_patients
from ..privacy.gradients import Loss, RecordGradients, collate, shape_of
from ..privacy.plan import Plan, Statistic
from ..privacy.randomness import Keys
from ..privacy.vetting import vet
from ..records.patients import Grouping, Indices
from ..records.writing import replacing
from ..study.errors import EpsiloError
from ..study.schema import Noise, Privacy, Study, Training
from ..study.validation import validate
from .dealing import deal_evenly
from .results import Results, Row
from .runs import OnProgress, Settings, run_all
from .virtual import Trained

_PROBES = 7
_RECORDS_AT_ONCE = 128


def simulate(
    make_model: Callable[[], nn.Module],
    loss: Loss,
    train: Dataset,
    test: Dataset,
    *,
    patients: Sequence[object] | np.ndarray | Tensor | None = None,
    registries: int = 6,
    epsilons: Sequence[float] = (1, 3, 8, float("inf")),
    noises: Sequence[Noise] = ("shared",),
    delta: float = 1e-7,
    repeats: int = 1,
    baselines: bool = True,
    out: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: OnProgress | None = None,
    **training: float,
) -> Results:
    """Train `make_model()` across simulated registries at each epsilon, and score it on `test`.

    The data sets hold (input, target) pairs, and `loss(outputs, targets)` returns one loss for each
    record. `patients` names the patient of each training record; by default each is their own.
    Further keywords are those of a study's `[training]` table.
    """
    given = {"epsilons": epsilons, "noises": noises, "repeats": repeats}
    settings = validate(Settings, given | {"seed": seed, "baselines": baselines})
    privacy = validate(Privacy, {"epsilon": 1, "delta": delta})
    schedule = validate(Training, {"held_back": 0, "clip": 1.0} | training)
    if not schedule.rounds:
        raise EpsiloError("rounds: Give 1 or more.")
    if isinstance(make_model, nn.Module):
        raise EpsiloError("Give a function that makes the model, so that each run starts afresh.")
    chosen = choose_device(device)
    task = _Task(lambda: make_model().to(chosen), loss, train, test)
    experiment = _ModuleExperiment(task, _identify(patients, train), registries, schedule, seed)
    out = None if out is None else Path(out)
    return run_all(experiment, settings, privacy, out=out, progress=progress)


def _identify(patients: Any, train: Dataset) -> pl.Series:
    size = len(cast(Sized, train))
    names = range(size) if patients is None else np.asarray(patients, dtype=object).tolist()
    if len(names) != size or any(name is None or name != name for name in names):
        raise EpsiloError(f"Give one patient for each of the {size:,} training records.")
    return pl.Series([str(name) for name in names], dtype=pl.String)


@dataclass(frozen=True)
class _Task:
    make_model: Callable[[], nn.Module]
    loss: Loss
    train: Dataset
    test: Dataset

    def __post_init__(self) -> None:
        for name, dataset in ("training", self.train), ("test", self.test):
            if not len(cast(Sized, dataset)):
                raise EpsiloError(f"The {name} data set is empty.")
            if not isinstance(first := dataset[0], tuple | list) or len(first) != 2:
                raise EpsiloError(f"Each item of the {name} data set must be (input, target).")


@dataclass(frozen=True)
class _Examples:
    """One registry's part of the training set."""

    grouping: Grouping
    source: RecordGradients

    def count(self, statistic: Statistic) -> ClippedSum:
        return count_patients(self.grouping)

    def gradients(self, blueprint: str, keys: Keys) -> RecordGradients:
        return self.source

    def appraise(self, statistic: Statistic, blueprint: str, keys: Keys) -> ClippedSum:
        raise ValueError("Only a study's coder is evaluated privately")


class _ModuleExperiment:
    def __init__(
        self, task: _Task, patients: pl.Series, registries: int, training: Training, seed: int
    ) -> None:
        self._task, self._patients = task, patients
        self.study: Study | None = None
        self.training, self.scored_on = training, "the test set"
        # What is not trained must be the same wherever the model is made.
        self._seed = seed
        model = self._make()
        self.name = type(model).__name__
        probes = np.linspace(0, len(patients) - 1, _PROBES).astype(np.int64)
        with seeded(seed):
            self._backward = vet(model, task.loss, task.train, probes)
        grouping, order = Grouping.of(patients)
        dealt = deal_evenly(grouping, registries)
        self.registries: Mapping[str, Holdings] = {
            name: self._hold(order[records]) for name, records in dealt.items()
        }

    def _make(self) -> nn.Module:
        with seeded(self._seed):
            return self._task.make_model()

    def _hold(self, records: Indices) -> _Examples:
        grouping, order = Grouping.of(self._patients.gather(records))
        examples = Subset(self._task.train, records[order].tolist())
        return _Examples(grouping, RecordGradients(self._backward, cast(Any, examples), grouping))

    def pool(self) -> _Examples:
        return self._hold(np.arange(len(self._patients)))

    def plan(self, privacy: Privacy) -> Plan:
        return calibrate(privacy, self.training, (PATIENTS,))

    def design(self, counts: Mapping[str, Noised], *, seed: int) -> Design:
        with seeded(seed):
            return Design("", read_weights(self._task.make_model()), GENERAL_PACE)

    @cached_property
    def _test_batches(self) -> list[Indices]:
        records = np.arange(len(cast(Sized, self._task.test)))
        size = _RECORDS_AT_ONCE if shape_of(self._task.test, records) else 1
        return np.split(records, range(size, len(records), size))

    def _load(self, trained: Trained) -> nn.Module:
        load_weights(model := self._make(), trained.weights)
        return model.eval()

    @torch.no_grad()
    def conclude(
        self, trained: Trained, plan: Plan, folder: Path | None, *, adapt: bool
    ) -> list[Row]:
        """Give the mean loss, and accuracy too if the model scores classes."""
        model, losses, pairs = self._load(trained), [], []
        if folder is not None:
            _save(model, folder)
        for records in self._test_batches:
            inputs, targets = collate(self._task.test, records, model)
            losses.append(self._task.loss(outputs := model(inputs), targets))
            if _classifies(outputs, targets):
                pairs.append(torch.stack([outputs.argmax(dim=1), targets]).cpu())
        agreement = compare(*torch.cat(pairs, dim=1).numpy()) if pairs else {}
        loss = torch.cat(losses).mean().item()
        return [{"registry": None, "task": "target", **agreement, "loss": loss}]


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

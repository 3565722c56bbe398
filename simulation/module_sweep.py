"""Maps epsilon to accuracy for a researcher's own PyTorch module."""

import hashlib
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, cast

import numpy as np
import polars as pl
import tomli_w
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from ..models.design import seeded
from ..models.weights import choose_device, read_weights
from ..privacy.calibration import PATIENTS, calibrate
from ..privacy.gradients import Loss
from ..records.patients import Grouping, Indices
from ..study.errors import EpsiloError
from ..study.fields import MAX_REGISTRIES
from ..study.frozen import Frozen
from ..study.schema import Privacy, Training
from ..study.validation import validate
from .dealing import deal_by_name
from .experiment import fingerprint
from .module_experiment import ModuleExperiment, Task
from .outline import Recipe
from .results import Results
from .runs import list_versions, run_all
from .scenarios import Population
from .settings import Grid, Options, read_options
from .varying import Changes, apply_changes

Names = Sequence[object] | np.ndarray | Tensor

_DIGESTED = 256  # records of a data set, which may be too large to read an extra time


class _Tables(Frozen):
    """Those of a study that apply to any module."""

    training: Training
    privacy: Privacy


def simulate(
    make_model: Callable[[], nn.Module],
    loss: Loss,
    train: Dataset,
    test: Dataset,
    *,
    patients: Names | None = None,
    held_by: Names | None = None,
    delta: float = 1e-7,
    **keywords: Any,
) -> Results:
    """Train `make_model()` across simulated registries at each epsilon, and score it on `test`.

    The data sets hold (input, target) pairs, and `loss(outputs, targets)` returns one loss for each
    record. `patients` names the patient of each training record; by default each is their own.
    `held_by` names its registry. Further keywords are `Options`, or keys of a study's `[training]`.
    """
    options = {name: keywords.pop(name) for name in Options.__annotations__ if name in keywords}
    settings = read_options(
        options,
        epsilons=[1, 3, 8, float("inf")],
        noises=["shared"],
        split="even" if held_by is None else "column",
    )
    tables = {"training": {"held_back": 0, "clip": 1.0} | keywords, "privacy": {"delta": delta}}
    if isinstance(make_model, nn.Module):
        raise EpsiloError("Give a function that makes the model, so that each run starts afresh.")
    for name, dataset in ("training", train), ("test", test):
        if not len(cast(Sized, dataset)):
            raise EpsiloError(f"The {name} data set is empty.")
        if not isinstance(first := dataset[0], tuple | list) or len(first) != 2:
            raise EpsiloError(f"Each item of the {name} data set must be (input, target).")
    population, order = _populate(train, patients, held_by)
    given = {"make_model": make_model, "loss": loss, "train": train, "test": test}
    task = Task(**given, population=population, order=order, seed=settings.seed)
    # A module is refused before any run starts.
    task.backward(choose_device("cpu" if settings.ray else settings.device))
    model = task.make(torch.device("cpu"))
    dealing = population.grouping.identifiers.to_list(), order.tolist(), population.grouping.sizes
    named = {name: own.tolist() for name, own in (population.named or {}).items()}
    inputs = {
        "the model, as made": _digest([str(model).split(" at 0x")[0], read_weights(model)]),
        "the loss's name": fingerprint(getattr(loss, "__name__", type(loss).__name__)),
        "a sample of train": _digest_sample(train),
        "a sample of test": _digest_sample(test),
        "patients and registries": fingerprint(*map(list, dealing), named),
    }

    def configure(changes: Changes) -> ModuleExperiment:
        own = validate(_Tables, apply_changes(tables, changes))
        if not own.training.rounds:
            raise EpsiloError("rounds: Give 1 or more.")
        plan = calibrate(own.privacy, own.training, (PATIENTS,))
        decisive = fingerprint(own.model_dump(), plan.model_dump(), inputs)
        return ModuleExperiment(task=task, plan=plan, fingerprint=decisive, **dict(own))

    asked = settings.model_dump(include={*Grid.model_fields, "cpus"}, exclude_defaults=True)
    arguments = "".join(f", {name}={value!r}" for name, value in (asked | keywords).items())
    recipe = Recipe(
        call=f"simulate(make_model, loss, train, test, {delta=}{arguments})",
        study=tomli_w.dumps(
            {name: {k: v for k, v in own.items() if v is not None} for name, own in tables.items()}
        ),
        inputs=inputs,
        versions=list_versions(),
    )
    name, progress = type(model).__name__, options.get("progress")
    return run_all(
        configure, settings, recipe, name=name, scored_on="the test set", progress=progress
    )


def _populate(
    train: Dataset, patients: Names | None, held_by: Names | None
) -> tuple[Population, Indices]:
    size = len(cast(Sized, train))
    grouping, order = Grouping.of(_name_records(patients, size, "patient"))
    named = None
    if held_by is not None:
        named = deal_by_name(_name_records(held_by, size, "registry").gather(order))
        if "" in named or len(named) > MAX_REGISTRIES:
            raise EpsiloError(f"held_by: Give at most {MAX_REGISTRIES} names, none of them blank.")
    return Population(grouping, named, partial(_read_classes, train, order)), order


def _name_records(given: Any, size: int, kind: str) -> pl.Series:
    names = range(size) if given is None else np.asarray(given, dtype=object).tolist()
    if len(names) != size or any(name is None or name != name for name in names):
        raise EpsiloError(f"Give one {kind} for each of the {size:,} training records.")
    return pl.Series([str(name) for name in names], dtype=pl.String)


def _read_classes(train: Dataset, order: Indices, task: str | None) -> Indices:
    targets = [np.asarray(train[record][1]) for record in order.tolist()]
    if task is not None or any(own.size != 1 or own.dtype.kind not in "biu" for own in targets):
        raise EpsiloError(
            "split: Label skew needs one class as each target, and takes no task. Use sizes:A, or "
            "name each record's registry with held_by."
        )
    return np.array([own.item() for own in targets], dtype=np.int64)


def _digest_sample(dataset: Dataset) -> str:
    size = len(cast(Sized, dataset))
    with seeded(0):  # it may augment its records
        sample = [dataset[record] for record in range(0, size, -(-size // _DIGESTED))]
    return _digest([size, *tree_leaves(sample)])


def _digest(leaves: list[Any]) -> str:
    digest = hashlib.sha256()
    for leaf in leaves:
        leaf = leaf.detach().to_dense().cpu().double().numpy() if isinstance(leaf, Tensor) else leaf
        digest.update(leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode())
    return digest.hexdigest()

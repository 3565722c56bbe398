"""What a sweep needs of a study, or of a researcher's own module."""

import hashlib
import json
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ..client.holdings import Holdings
from ..models.blueprint import Noised
from ..models.design import Design
from ..privacy.plan import Plan
from ..records.patients import Indices
from ..study.errors import EpsiloError
from ..study.schema import Privacy, Study, Training
from .dealing import Dealt
from .outline import Score
from .scenarios import Population
from .varying import Changes
from .virtual import Trained


class Experiment(Protocol):
    """Records, a model to train on them at one epsilon, and a way to score it. It is pickled."""

    @property
    def study(self) -> Study | None: ...

    @property
    def training(self) -> Training: ...

    @property
    def privacy(self) -> Privacy: ...

    @property
    def plan(self) -> Plan: ...

    @property
    def fingerprint(self) -> str:
        """Of the records and all of the above."""
        ...

    @property
    def populations(self) -> tuple[Population, Population | None]:
        """The training records, and the test records if they can be dealt too."""
        ...

    def hold(self, records: Indices, labelled_as: Indices, device: torch.device) -> Holdings:
        """Return training records, with the labels of the records `labelled_as`."""
        ...

    def design(self, counts: Mapping[str, Noised], *, seed: int) -> Design: ...

    def conclude(
        self,
        trained: Trained,
        registries: Mapping[str, Holdings],
        testing: Dealt,
        device: torch.device,
        folder: Path | None,
    ) -> list[Score]:
        """Save the model in `folder`, if one is given, and score it.

        Return a score for each task: with `registry` None for all patients, then for each's own.
        """
        ...

    def losses(self, trained: Trained, holdings: Holdings, records: Indices) -> NDArray[np.float64]:
        """Return the model's loss on each record. It is NaN for one with no label."""
        ...


Configure = Callable[[Changes], Experiment]
"""Raises `EpsiloError` if the changes are refused."""


class Memo(dict[Hashable, Any]):
    """What one process has worked out, refusals too. Another process gets it empty."""

    def recall[T](self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            try:
                self[key] = make()
            except EpsiloError as error:
                self[key] = error
        if isinstance(self[key], EpsiloError):
            raise self[key]
        return self[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

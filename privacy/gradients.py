"""The clipped sum of any module's gradients, from one explicit gradient for each record.

This is for a researcher's own module in simulation. It batches records, which a registry must not
do with weights that another chose; `models/deep.py` says why.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from ..models.weights import count_weights, trainable
from ..records.patients import Grouping, Indices
from .clipping import FIXED, Clipper, Rule, zero_rows
from .noise import Vector

Loss = Callable[[Any, Any], Tensor]
"""Takes a batch's outputs and targets, and returns one loss for each record."""

_GRADIENT_BYTES = 2**28
_LARGEST_BATCH = 64


class Examples(Protocol):
    """Records as a PyTorch `Dataset` holds them."""

    def __getitem__(self, record: int, /) -> tuple[Any, Any]:
        """Return the module's input and the loss's target."""
        ...


@dataclass(frozen=True)
class Backward:
    """A way to get each record's gradient from a batch of at most `limit` records."""

    model: nn.Module
    rows: Callable[[Any, Any], list[Tensor]]
    """Takes inputs and targets, and returns [records, size] for each trainable parameter."""
    limit: int


def with_opacus(model: nn.Module, loss: Loss) -> Backward:
    """Use Opacus's hooks, which stay on `model`. Check a stranger's module with `vet` first."""
    from opacus import GradSampleModule  # it takes seconds to load, and not every model needs it

    hooked = GradSampleModule(model, loss_reduction="sum")

    def rows(inputs: Any, targets: Any) -> list[Tensor]:
        hooked.zero_grad(set_to_none=True)
        with warnings.catch_warnings(action="ignore"):  # torch warns of hooks on a first layer
            loss(hooked(inputs), targets).sum().backward()
        samples: list[Any] = [getattr(p, "grad_sample", None) for p in trainable(model)]
        return [sample.reshape(len(sample), -1) for sample in samples]

    fits = _GRADIENT_BYTES // (4 * count_weights(model))
    return Backward(model, rows, limit=min(max(fits, 1), _LARGEST_BATCH))


def with_autograd(model: nn.Module, loss: Loss) -> Backward:
    """Take one record at a time, which is slow and right for every module."""

    def rows(inputs: Any, targets: Any) -> list[Tensor]:
        value = loss(model(inputs), targets).sum()
        gradients = torch.autograd.grad(value, trainable(model), materialize_grads=True)
        return [gradient.to_dense().reshape(1, -1) for gradient in gradients]

    return Backward(model, rows, limit=1)


def collate(examples: Examples, records: Indices, model: nn.Module) -> tuple[Any, Any]:
    """Return the inputs and targets of `records`, on the model's device."""
    device = next(model.parameters()).device
    batch = default_collate([examples[int(record)] for record in records])
    inputs, targets = tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
    return inputs, targets


def shape_of(examples: Examples, records: Indices) -> Hashable | None:
    """Return the shape that all of `records` have, or None if they differ."""
    shapes = {tuple(np.shape(leaf) for leaf in tree_leaves(examples[int(r)])) for r in records}
    return shapes.pop() if len(shapes) == 1 else None


class RecordGradients:
    def __init__(self, backward: Backward, examples: Examples, grouping: Grouping) -> None:
        self.model = backward.model
        self._backward = backward
        self._examples = examples
        self._grouping = grouping
        self._shape = cache(lambda p: shape_of(examples, grouping.records_of(np.array([p]))))

    def __call__(self, patients: Indices, *, bound: float, rule: Rule = FIXED) -> Vector:
        parameters, clipper = trainable(self.model), Clipper(bound, rule)
        total = parameters[0].new_zeros(count_weights(self.model), dtype=torch.float64)
        pieces = total.split([parameter.numel() for parameter in parameters])
        by_shape: dict[Hashable, list[int]] = {}
        for patient in patients.tolist():
            by_shape.setdefault(self._shape(patient), []).append(patient)
        for shape, alike in by_shape.items():
            size = 1 if shape is None else self._backward.limit
            for finished, sums in self._sum_by_patient(np.array(alike), size):
                records = total.new_tensor(self._grouping.sizes[finished])
                squares = [rows.norm(dim=1, dtype=torch.float64).square() for rows in sums]
                norms = torch.stack(squares).sum(dim=0).sqrt() / records
                factors = clipper.factors(norms) / records
                for piece, rows in zip(pieces, sums, strict=True):
                    piece += factors @ zero_rows(rows, factors > 0).double()
        return clipper.finish(total.cpu().numpy())

    def _sum_by_patient(
        self, patients: Indices, size: int
    ) -> Iterator[tuple[Indices, list[Tensor]]]:
        """Yield patients with the sums of their records' gradients, always added in order."""
        records = self._grouping.records_of(patients)
        carried: list[Tensor] | None = None  # of a patient whose records go on in this batch
        for start in range(0, len(records), size):
            batch = records[start : start + size]
            sums = self._backward.rows(*collate(self._examples, batch, self.model))
            owners = self._grouping.owners[batch]
            opens = np.diff(owners, prepend=-1) != 0
            if carried is not None or not opens.all():
                places = torch.from_numpy(np.cumsum(opens) - 1).to(sums[0].device)
                begun = [rows.new_zeros(int(opens.sum()), rows.shape[1]) for rows in sums]
                for rows, earlier in zip(begun, carried or [], strict=False):
                    rows[0] = earlier
                sums = [b.index_add_(0, places, rows) for b, rows in zip(begun, sums, strict=True)]
            goes_on = batch[-1] + 1 < self._grouping.starts[owners[-1] + 1]
            carried = [rows[-1] for rows in sums] if goes_on else None
            done = int(opens.sum() - goes_on)
            yield owners[opens][:done], [rows[:done] for rows in sums]

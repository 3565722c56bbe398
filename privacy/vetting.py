"""Decides how to get per-record gradients from a module that we did not write.

Opacus is silently wrong for some modules (a padded embedding, a weight used outside its layer, a
loss scaled by its batch). So it is used only where it agrees with autograd, one record at a time.
"""

import copy

import torch
from torch import Tensor, nn

from ..models.layers import refuse_batch_norm
from ..models.weights import count_weights, trainable
from ..records.patients import Indices
from ..study.errors import EpsiloError
from .gradients import Backward, Examples, Loss, collate, shape_of, with_autograd, with_opacus

_TOLERANCE = 1e-3


def vet(model: nn.Module, loss: Loss, examples: Examples, records: Indices) -> Backward:
    """Return a simulation's fastest way that is right on a few `records`, or refuse the module."""
    if count_weights(model) == 0:
        raise EpsiloError("The model has no trainable parameter.")
    _refuse_shared_state(copy.deepcopy(model).train(), loss, examples, records[:1])
    agrees = shape_of(examples, records) and _opacus_agrees(model, loss, examples, records)
    return (with_opacus if agrees else with_autograd)(model.train(), loss)


def _refuse_shared_state(model: nn.Module, loss: Loss, examples: Examples, record: Indices) -> None:
    refuse_batch_norm(model)
    before = copy.deepcopy(model.state_dict())
    inputs, targets = collate(examples, record, model)
    losses = loss(model(inputs), targets)
    if losses.shape != (1,):
        raise EpsiloError(
            f"The loss of a batch of one record has shape {tuple(losses.shape)}. Return one loss "
            'for each record, as CrossEntropyLoss(reduction="none") does.'
        )
    for name, tensor in model.state_dict().items():
        if not torch.equal(tensor, before[name]):
            raise EpsiloError(
                f"{name!r} changes whenever a record is read, and noise does not protect it. Turn "
                "off that layer's running statistics or max_norm."
            )


def _opacus_agrees(model: nn.Module, loss: Loss, examples: Examples, records: Indices) -> bool:
    probe = copy.deepcopy(model).train()
    for layer in probe.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.p = 0
    with torch.no_grad():  # a layer that starts at zero would hide the faults before it
        for parameter in trainable(probe):
            parameter += 0.01 * torch.randn_like(parameter)
    reference = with_autograd(probe, loss)
    expected = torch.cat([_flatten(reference, examples, one) for one in records[:, None]])
    try:
        hooked = with_opacus(probe, loss)
        # Two sizes, lest the batch be mistaken for another axis of the same length.
        return all(
            _close(_flatten(hooked, examples, records[rows]), expected[rows])
            for rows in ([*range(len(records))], [0, len(records) - 1, 0])
        )
    except Exception:  # Opacus has no one error for a module that it cannot handle
        return False


def _flatten(backward: Backward, examples: Examples, records: Indices) -> Tensor:
    return torch.cat(backward.rows(*collate(examples, records, backward.model)), dim=1)


def _close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all())

"""Fits a shared model to one registry's own records, without noise, for its own use only."""

import numpy as np
import torch

from ..models.blueprint import Blueprint
from ..models.design import Coder, design_from
from ..models.saved import Model, assemble_coder
from ..models.weights import Weights, choose_device, load_weights, read_weights
from ..records.patients import Indices
from ..records.reading import read_records, refuse_unlabelled
from ..records.sources import Files
from ..study.errors import EpsiloError
from .holdings import Reports

_STEPS = 30
_MOMENTUM = 0.85
_CAUTION = 0.5  # of the longest stable step


def adapt(model: Model, path: Files, *, device: str = "auto") -> Model:
    """Return `model` adapted to the labelled records in a file. It carries no guarantee.

    Its thresholds no longer hold, so it has none until it is recalibrated on other records.
    """
    if model.study.family == "counts":
        raise EpsiloError("Tables of counts have nothing to adapt. Give a trained model.")
    patients = read_records(path, model.study).patients
    if not (patients.labels >= 0).any():
        raise refuse_unlabelled(path)
    blueprint, coder = adapt_coder(
        Reports(model.study, patients, choose_device(device)),
        np.arange(len(patients.grouping)),
        model.blueprint.model_dump_json(),
        read_weights(model.coder),
    )
    provenance = model.provenance.model_copy(update={"kind": "adapted"})
    fitted = sorted({*model.fitted, *patients.hash_records().tolist()})
    return Model(model.study, blueprint, coder, provenance, fitted=tuple(fitted))


def adapt_coder(
    reports: Reports, patients: Indices, blueprint: str, weights: Weights
) -> tuple[Blueprint, Coder]:
    shape, clip = Blueprint.model_validate_json(blueprint), reports.study.training.clip
    coder = assemble_coder(reports.study, blueprint, weights).to(reports.device)
    source = reports.gradients(blueprint)
    step = design_from(reports.study, shape, coder).pace.longest_step * _CAUTION
    flat = torch.tensor(weights)
    optimiser = torch.optim.SGD([flat], lr=step, momentum=_MOMENTUM, nesterov=True)
    for _ in range(_STEPS):
        load_weights(source.model, flat.numpy())
        total = torch.from_numpy(source(patients, bound=clip))
        flat.grad = total.float() / (clip * max(1, len(patients)))
        optimiser.step()
    load_weights(coder, flat.numpy())
    return shape, coder

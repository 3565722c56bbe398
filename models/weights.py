"""A model's trainable parameters as one flat vector, which is how they travel."""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import nn

from ..study.errors import EpsiloError

Weights = NDArray[np.float32]


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def count_weights(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in trainable(model))


def read_weights(model: nn.Module) -> Weights:
    pieces = [parameter.detach().flatten().float().cpu() for parameter in trainable(model)]
    return torch.cat(pieces).numpy()


def load_weights(model: nn.Module, weights: Weights) -> None:
    start = 0
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # that `weights` is read-only
        for parameter in trainable(model):
            piece = torch.from_numpy(weights[start : start + parameter.numel()])
            parameter.copy_(piece.view_as(parameter))
            start += parameter.numel()


def to_tensor(array: np.ndarray | csr_array, device: torch.device) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array).to(device)
    rows = csr_array(array.sorted_indices())
    starts, columns, values = (to_tensor(a, device) for a in (rows.indptr, rows.indices, rows.data))
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse rows "beta"
        return torch.sparse_csr_tensor(starts, columns, values, rows.shape)


def zeros(size: int, device: torch.device) -> torch.Tensor:
    """In float64. NumPy asks the system for huge pages, which are several times faster to touch."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(size))
    return torch.zeros(size, dtype=torch.float64, device=device)


def choose_device(name: str = "auto") -> torch.device:
    """Return the named device. `auto` is CUDA when it is present."""
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    chosen = {"auto": present[:2][-1], "cuda": "cuda:0"}.get(name, name)
    if chosen not in present:
        raise EpsiloError(f"No device is named {name!r} here. Give auto or {' or '.join(present)}.")
    return torch.device(chosen)

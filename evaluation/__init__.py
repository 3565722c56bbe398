"""Prediction, abstention, metrics and gates."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .prediction import Predictor


def load(folder: str | Path, *, device: str = "auto") -> Predictor:
    """Open a saved model, to code reports with."""
    from ..models.saved import load_model
    from .prediction import Predictor

    return Predictor(load_model(folder, device=device))

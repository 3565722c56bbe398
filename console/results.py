"""What a finished study made: the figures of its model's card, and the model."""

from functools import lru_cache
from pathlib import Path

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..models.quality import Assessment
from ..study.errors import EpsiloError
from ..study.provenance import Provenance
from .downloads import attachment, zip_folder


class Results(BaseModel, frozen=True):
    """The part of `model.json` that needs no weights to be loaded."""

    sha256: str
    provenance: Provenance
    assessment: Assessment | None


@lru_cache(maxsize=16)
def read_results(model: Path) -> Results:
    try:
        return Results.model_validate_json((model / "model.json").read_bytes())
    except (OSError, ValidationError):
        raise EpsiloError(f"{model}: The model is damaged. Restore it.") from None


def send_model(study: str, model: Path) -> Response:
    if not model.exists():
        raise HTTPException(404, f"The model of {study} is not here.")
    return attachment(f"{study}.zip", zip_folder(model, "model"))

"""What a finished study made: the figures of its model's card, and the model."""

from functools import lru_cache
from pathlib import Path

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..models.quality import NOT_ASSESSED, NOT_MEASURED, TABLES, Assessment
from ..study.errors import EpsiloError
from ..study.kinds import Kind
from ..study.provenance import Provenance
from .downloads import attachment, zip_folder


class _Task(BaseModel, frozen=True):
    kind: Kind = "class"


class _Study(BaseModel, frozen=True):
    tasks: dict[str, _Task]


class Results(BaseModel, frozen=True):
    """The part of `model.json` that needs no weights to be loaded."""

    sha256: str
    provenance: Provenance
    assessment: Assessment | None
    study: _Study

    @property
    def otherwise(self) -> str:
        """What to say where there is no assessment."""
        kinds = {task.kind for task in self.study.tasks.values()}
        if kinds == {"class"}:
            return NOT_ASSESSED
        return NOT_MEASURED if kinds & {"survival", "labels"} else TABLES


@lru_cache(maxsize=16)
def read_results(model: Path) -> Results:
    try:
        return Results.model_validate_json((model / "model.json").read_bytes())
    except OSError, ValidationError:
        raise EpsiloError(f"{model}: The model is damaged. Restore it.") from None


def send_model(study: str, model: Path) -> Response:
    if not model.exists():
        raise HTTPException(404, f"The model of {study} is not here.")
    return attachment(f"{study}.zip", zip_folder(model, "model"))

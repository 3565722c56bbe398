"""A trained model, and the folder that it is saved in.

The folder holds `model.safetensors`, `model.json` (a `_Record`) and `card.md`, which is for people.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import safetensors.torch
from safetensors import SafetensorError

from ..records.writing import replacing, require_unused
from ..study.errors import EpsiloError
from ..study.frozen import Frozen
from ..study.schema import Study
from ..study.validation import validate
from .blueprint import Blueprint
from .card import Provenance, write_card
from .design import Coder, build_coder
from .weights import Weights, choose_device, load_weights

FORMAT = 1


class _Record(Frozen):
    format: Literal[1] = FORMAT
    sha256: str
    """Of the weights' file."""
    provenance: Provenance
    study: Study
    blueprint: Blueprint


@dataclass(frozen=True)
class Model:
    study: Study
    blueprint: Blueprint
    coder: Coder
    provenance: Provenance

    @cached_property
    def _weights(self) -> bytes:
        return safetensors.torch.save(
            {
                name: (tensor.float() if tensor.is_floating_point() else tensor).cpu()
                for name, tensor in self.coder.state_dict().items()
            }
        )

    @cached_property
    def sha256(self) -> str:
        """Of `model.safetensors`."""
        return hashlib.sha256(self._weights).hexdigest()

    def save(self, folder: str | Path) -> None:
        """Write the model to a new folder, whole or not at all."""
        require_unused(folder := Path(folder))
        record = _Record(
            sha256=self.sha256,
            provenance=self.provenance,
            study=self.study,
            blueprint=self.blueprint,
        )
        card = write_card(self.study, self.blueprint, self.provenance, self.sha256)
        with replacing(folder) as draft:
            draft.mkdir()
            (draft / "model.safetensors").write_bytes(self._weights)
            (draft / "model.json").write_text(record.model_dump_json(), encoding="utf-8")
            (draft / "card.md").write_text(card, encoding="utf-8")


def assemble_coder(study: Study, blueprint: str, weights: Weights) -> Coder:
    coder = build_coder(study, Blueprint.model_validate_json(blueprint))
    load_weights(coder, weights)
    return coder.eval()


def assemble_model(study: Study, blueprint: str, weights: Weights, provenance: Provenance) -> Model:
    """Return the model that training produced."""
    coder = assemble_coder(study, blueprint, weights)
    return Model(study, Blueprint.model_validate_json(blueprint), coder, provenance)


def load_model(folder: str | Path, *, device: str = "auto") -> Model:
    """Open a saved model. Nothing in the folder is executed."""
    folder = Path(folder)
    try:
        written = json.loads((folder / "model.json").read_bytes())
        weights = (folder / "model.safetensors").read_bytes()
        if written["format"] > FORMAT:
            raise EpsiloError(f"{folder}: A newer Epsilo saved this model. Upgrade to open it.")
        record = validate(_Record, written, source=folder / "model.json")
        if hashlib.sha256(weights).hexdigest() != record.sha256:
            raise ValueError
        coder = build_coder(record.study, record.blueprint)
        coder.load_state_dict(safetensors.torch.load(weights))
    except OSError as error:
        raise EpsiloError(
            f"{error.filename}: {error.strerror}. Give the folder that holds model.json; a sweep "
            "keeps one for each run under models/."
        ) from None
    except (ValueError, LookupError, TypeError, RuntimeError, SafetensorError):
        raise EpsiloError(f"{folder}: The model's files are damaged. Copy them again.") from None
    coder.to(choose_device(device))
    return Model(record.study, record.blueprint, coder.eval(), record.provenance)

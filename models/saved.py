"""A trained model, and the folder that it is saved in.

The folder holds `model.safetensors`, `model.json` (a `_Record`) and `card.md`, which is for people,
as are the tables and plots of some kinds.
The weights' file carries a digest of the record, so its own hash names all that decides a code.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
from safetensors import SafetensorError

from ..records.drafts import replacing, require_unused
from ..study.errors import EpsiloError
from ..study.frozen import Frozen
from ..study.provenance import Provenance
from ..study.schema import Study
from ..study.validation import validate
from .blueprint import Blueprint
from .card import write_card
from .design import Coder, build_coder
from .exhibits import write_exhibits
from .quality import Assessment, name_fields
from .weights import Weights, choose_device, load_weights

FORMAT = 1


class _Record(Frozen):
    format: Literal[1] = FORMAT
    provenance: Provenance
    assessment: Assessment | None
    study: Study
    blueprint: Blueprint
    fitted: tuple[int, ...] = ()


@dataclass(frozen=True)
class Packed:
    """The content of `model.json` and `model.safetensors`."""

    record: bytes
    weights: bytes

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.weights).hexdigest()


@dataclass(frozen=True)
class Model:
    study: Study
    blueprint: Blueprint
    coder: Coder
    provenance: Provenance
    assessment: Assessment | None = None
    fitted: tuple[int, ...] = ()
    """The hashes of the records that it was adapted to."""

    @cached_property
    def packed(self) -> Packed:
        """A model that was opened keeps the very bytes that it came in."""
        parts = {name: getattr(self, name) for name in _Record.model_fields if name != "format"}
        record = json.loads(_Record(**parts).model_dump_json())
        tensors = {
            name: (tensor.float() if tensor.is_floating_point() else tensor).to("cpu", copy=True)
            for name, tensor in self.coder.state_dict().items()
        }
        weights = safetensors.torch.save(tensors, {"record": _digest(record)})
        sha256 = {"sha256": hashlib.sha256(weights).hexdigest()}
        return Packed(json.dumps(sha256 | record, separators=(",", ":")).encode(), weights)

    @property
    def sha256(self) -> str:
        """Of `model.safetensors`."""
        return self.packed.sha256

    def save(self, folder: str | Path) -> None:
        """Write the model to a new folder, whole or not at all."""
        require_unused(folder := Path(folder))
        card = write_card(self.study, self.blueprint, self.provenance, self.assessment, self.sha256)
        with replacing(folder) as draft:
            draft.mkdir(0o777 if self.provenance.kind == "federated" else 0o700)
            (draft / "model.safetensors").write_bytes(self.packed.weights)
            (draft / "model.json").write_bytes(self.packed.record)
            (draft / "card.md").write_text(card, encoding="utf-8")
            write_exhibits(self.study, self.coder, draft)


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()


def assemble_coder(study: Study, blueprint: str, weights: Weights) -> Coder:
    coder = build_coder(study, Blueprint.model_validate_json(blueprint))
    load_weights(coder, weights)
    return coder.eval()


def load_model(folder: str | Path, *, device: str = "auto") -> Model:
    """Open a saved model. Nothing in the folder is executed."""
    return unpack_model(read_packed(Path(folder)), Path(folder), device)


def read_packed(folder: Path) -> Packed:
    try:
        return Packed(*((folder / f"model.{end}").read_bytes() for end in ("json", "safetensors")))
    except OSError as error:
        raise EpsiloError(
            f"{error.filename}: {error.strerror}. Give the folder that holds model.json; a sweep "
            "keeps one for each run under models/."
        ) from None


def unpack_model(packed: Packed, folder: Path, device: str) -> Model:
    """`folder` is for messages."""
    try:
        written = dict(json.loads(packed.record))
        if written["format"] > FORMAT:
            raise EpsiloError(f"{folder}: A newer Epsilo saved this model. Upgrade to open it.")
        if written.pop("sha256") != packed.sha256:
            raise ValueError
        header = packed.weights[8 : 8 + int.from_bytes(packed.weights[:8], "little")]
        if json.loads(header)["__metadata__"]["record"] != _digest(written):
            raise ValueError
        record = validate(_Record, written, source=folder / "model.json")
        if record.assessment and list(record.assessment.tasks) != name_fields(record.study):
            raise ValueError
        if record.assessment and not record.assessment.measures.keys() <= record.study.tasks.keys():
            raise ValueError
        coder = build_coder(record.study, record.blueprint)
        coder.load_state_dict(safetensors.torch.load(packed.weights))
    except ValueError, LookupError, TypeError, RuntimeError, SafetensorError:
        raise EpsiloError(
            f"{folder}: The model's files are damaged, or have been edited. Copy them again."
        ) from None
    parts = {name: value for name, value in record if name != "format"}
    model = Model(coder=coder.to(choose_device(device)).eval(), **parts)
    vars(model)["packed"] = packed
    return model

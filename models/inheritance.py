"""Starting a study from an earlier model."""

from dataclasses import dataclass

from ..study.errors import EpsiloError
from ..study.provenance import Ancestor
from ..study.schema import Study
from .context import CaseCoder
from .deep import DeepCoder
from .design import Design, design_from, seeded
from .linear import LinearCoder
from .saved import load_model

# These change no weight's meaning. What a name or a path stands for is among the attachments.
_MAY_DIFFER = {"start", "words", "dropout", "max_tokens", "precision", "l1"}
_MAY_DIFFER |= {"tokenizer", "embeddings", "encoder"}


@dataclass(frozen=True)
class Inheritance:
    design: Design
    ancestors: tuple[Ancestor, ...]
    """The parent first."""
    is_protected: bool
    """Whether the parent may be shown to other registries."""


def inherit(study: Study) -> Inheritance | None:
    """Return what the study takes from the model that `model.start` names, if it names one."""
    if study.model.start is None:
        return None
    parent = load_model(study.model.start, device="cpu")
    if parent.study.data.cases and not study.data.cases:
        raise EpsiloError(f"model.start: {study.model.start} reads whole cases. Add [data.cases].")
    if _shape(parent.study) != _shape(study):
        raise EpsiloError(
            f"model.start: {study.model.start} has other inputs, tasks, descriptions, [model] "
            f"settings or abstention.method. Copy them from the study {parent.study.name!r}."
        )
    provenance = parent.provenance
    ancestor = Ancestor(
        name=parent.study.name,
        sha256=parent.sha256,
        guarantee=provenance.guarantee,
        cohorts=parent.study.data.cohorts,
        held_back=parent.study.training.held_back if parent.study.training.rounds else 1,
    )
    _require_blind(study, (ancestor, *provenance.ancestors))
    coder = parent.coder
    if study.data.cases and isinstance(coder, LinearCoder | DeepCoder):
        with seeded(0):
            coder = CaseCoder(study, parent.blueprint, coder)
    return Inheritance(
        design_from(study, parent.blueprint, coder),
        (ancestor, *provenance.ancestors),
        is_protected=provenance.kind == "federated",
    )


def _require_blind(study: Study, ancestors: tuple[Ancestor, ...]) -> None:
    """An evaluation on patients whom the model has seen would flatter it."""
    for earlier in ancestors:
        if study.training.held_back > earlier.held_back and earlier.may_have_read(
            study.data.cohorts
        ):
            raise EpsiloError(
                f"training.held_back: {earlier.name!r} trained on some of those patients. Give at "
                f"most {earlier.held_back:g}, unless both studies name cohorts and share none."
            )


def _shape(study: Study) -> object:
    return (
        [(n, t.kind, t.codes, t.screen, t.parents, t.intervals) for n, t in study.tasks.items()],
        [*study.data.numeric.items(), *study.data.categorical.items()],
        [bool(study.data.text), bool(study.data.events)],
        study.model.model_dump(exclude=_MAY_DIFFER),
        study.attachments.model_dump(),
        study.abstention.method,
    )

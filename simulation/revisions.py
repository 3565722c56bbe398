"""Makes the study that results from changing some of another's keys."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..study.coders import Attachments, Model, name_tokenizer
from ..study.loading import attach
from ..study.schema import Study, StudyFile
from ..study.validation import validate
from .experiment import Memo
from .varying import Changes, apply_changes


def list_tables(study: Study) -> dict[str, Any]:
    """Return what the study's file would say."""
    tables = study.model_dump(exclude_unset=True, exclude_none=True, exclude={"attachments"})
    return tables | {"model": tables.get("model", {}) | {"kind": study.model.kind}}


class Reviser:
    """Paths in the changes are relative to the study file at `path`."""

    def __init__(self, study: Study, path: Path) -> None:
        self._study, self._path, self._attachments = study, path, Memo()

    def revise(self, changes: Changes) -> Study:
        tables = list_tables(self._study)
        if "model.kind" in changes:
            tables["model"] = _carry_over(tables["model"], changes["model.kind"])
        tables = apply_changes(tables, changes)
        if isinstance(model := tables["model"], dict) and isinstance(model.get("start"), str):
            started = model["start"] == self._study.model.start
            model["start"] = model["start"] if started else str(self._path.parent / model["start"])
        revised = validate(StudyFile, tables)
        key = repr(revised.tasks), _name_sources(revised)
        attachments = self._attachments.recall(key, lambda: self._attach(revised))
        return Study(**dict(revised), attachments=attachments)

    def _attach(self, revised: StudyFile) -> Attachments:
        """Fetch only what has changed."""
        base = self._study
        tasks = {n: task for n, task in revised.tasks.items() if task != base.tasks.get(n)}
        described = {n: own for n, own in base.attachments.descriptions.items() if n not in tasks}
        same_model = _name_sources(revised) == _name_sources(base)
        model = StudyFile.model_fields["model"].default if same_model else revised.model
        new = attach(revised.model_copy(update={"tasks": tasks, "model": model}), self._path)
        descriptions = {"descriptions": described | new.descriptions}
        return (base.attachments if same_model else new).model_copy(update=descriptions)


def _name_sources(study: StudyFile) -> tuple[object, ...]:
    model = study.model
    return (
        name_tokenizer(model),
        getattr(model, "encoder", None),
        getattr(model, "embeddings", None),
    )


def _carry_over(model: dict[str, Any], kind: object) -> dict[str, Any]:
    """Leave behind the keys that only the study's own kind of model has."""
    try:
        TypeAdapter(Model).validate_python(model | {"kind": kind})
    except ValidationError as error:
        for finding in error.errors():
            if finding["type"] == "bad_key" and (key := finding.get("ctx", {})["key"]) in model:
                return _carry_over({k: v for k, v in model.items() if k != key}, kind)
    return model

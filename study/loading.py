"""Reads a study file and attaches what it points to."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .coders import Attachments, Settings, Transformer, name_tokenizer
from .codes import CodeList, UnreadableCode, label_key
from .encoders import fetch_encoder
from .errors import EpsiloError
from .files import format_suffix, name_place
from .schema import Study, StudyFile
from .tables import READERS, read_table
from .tokenizers import fetch_tokenizer
from .toml_files import read_toml
from .validation import validate


def load_study(path: str | Path) -> Study:
    """Return the study in a TOML file. Paths inside it are relative to the file."""
    if format_suffix(path := Path(path)) in (*READERS.keys() - {".txt"}, ".xml", ".hl7"):
        raise EpsiloError(f"{path}: This is a file of records. Give the study's .toml file first.")
    study = validate(StudyFile, read_code_files(read_toml(path), path), source=path)
    if study.model.start is not None:
        start = {"start": str((path.parent / study.model.start).absolute())}
        study = study.model_copy(update={"model": study.model.model_copy(update=start)})
    return Study(**dict(study), attachments=attach(study, path))


def list_code_files(given: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the multi-label tasks whose `codes` names a file."""
    tasks = given.get("tasks")
    for name, task in tasks.items() if isinstance(tasks, dict) else ():
        match task:
            case {"kind": "labels", "codes": str(file)} if format_suffix(Path(file)) in READERS:
                yield name, task


def read_code_files(given: dict[str, Any], path: Path) -> dict[str, Any]:
    """Put each such file's codes and parents in its place."""
    for name, task in list_code_files(given):
        try:
            task["codes"], parents = _read_hierarchy(path.parent / task["codes"])
        except EpsiloError as error:
            raise EpsiloError(f"{path}: tasks.{name}.codes: {error}") from None
        task.setdefault("parents", parents)
    return given


def _read_hierarchy(path: Path) -> tuple[list[str], dict[str, str]]:
    table = read_table(path, ["code"], ["parent"])
    typed = table.columns["code"].to_list()
    above = table.columns["parent"].to_list() if "parent" in table.columns else [""] * len(typed)
    spellings: dict[str, str] = {}
    for code in filter(str.strip, typed):
        spellings.setdefault(label_key(code), code.strip())
    parents: dict[str, str] = {}
    for row, code, parent in zip(table.rows, typed, above, strict=True):
        if code.strip() and parent.strip():
            if (known := spellings.get(label_key(parent))) is None:
                raise EpsiloError(f"{name_place(path, row)}: {parent!r} has no row. Add one.")
            if parents.setdefault(spellings[label_key(code)], known) != known:
                raise EpsiloError(f"{name_place(path, row)}: {code!r} has two parents. Keep one.")
    return list(spellings.values()), parents


def attach(study: StudyFile, path: Path) -> Attachments:
    descriptions = {}
    for name, task in study.tasks.items():
        if task.descriptions is not None:
            try:
                file = path.parent / task.descriptions
                descriptions[name] = _read_descriptions(file, task.code_list)
            except EpsiloError as error:
                raise EpsiloError(f"{path}: tasks.{name}.descriptions: {error}") from None
    return validate(Attachments, {"descriptions": descriptions} | _fetch(study.model, path))


def _fetch(model: Settings, path: Path) -> dict[str, Any]:
    """Return the public tokenizer, encoder and weights that the model names."""
    if (name := name_tokenizer(model)) is None:
        return {}
    key = "encoder" if isinstance(model, Transformer) else "embeddings"
    key = key if getattr(model, key, None) else "tokenizer"
    try:
        fetched = {"tokenizer": fetch_tokenizer(name, path.parent)}
        if key == "tokenizer":
            return fetched
        encoder, weights = fetch_encoder(name, path.parent, embeddings_only=key == "embeddings")
    except Exception as error:  # the hub, its HTTP client and the parsers share no error type
        cause = str(error).split("\n")[0][:200] or type(error).__name__
        raise EpsiloError(
            f"{path}: model.{key}: Cannot load {name!r} ({cause}). Give a model's name on the "
            "Hugging Face hub, or a folder with its tokenizer.json and safetensors weights."
        ) from error
    sha256 = hashlib.sha256(weights).hexdigest()
    return fetched | {"encoder": encoder, "weights": weights, "weights_sha256": sha256}


def _read_descriptions(path: Path, codes: CodeList) -> dict[str, tuple[str, ...]]:
    wordings: dict[str, list[str]] = {}
    table = read_table(path, ["label"], ["code"], first_as="code")
    for typed, label in table.columns.select("code", "label").iter_rows():
        try:
            code = codes.read(typed)
        except UnreadableCode:
            continue  # a code book may cover more than the task does
        if code is not None and label.strip():
            wordings.setdefault(code, []).append(label.strip())
    if not wordings:
        raise EpsiloError(
            f"{path}: No row describes a code of this task. Put the codes first or under 'code', "
            "and their wording under 'label'."
        )
    return {code: tuple(labels) for code, labels in wordings.items()}

"""Reads a study that a browser sends. It can name no file of this machine's.

Each path in it is replaced before it is loaded: by one of the files that came with it, or by the
model of a study that finished here.
"""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

import tomli_w

from ..records.drafts import scratch_folder
from ..server.home import CoordinatorHome
from ..server.studies import list_studies, model_folder
from ..study.errors import EpsiloError, suggest
from ..study.loading import list_code_files, load_study, read_code_files
from ..study.schema import Study, StudyFile
from ..study.toml_files import read_toml
from ..study.validation import validate

MOST_BYTES = 32 * 2**20

_FETCHED = ("tokenizer", "embeddings", "encoder")


def read_upload(home: CoordinatorHome, study: BinaryIO, files: Mapping[str, BinaryIO]) -> Study:
    """Return the study, with the tables that it names taken from `files`."""
    with scratch_folder(home.subfolder("studies").absolute()) as folder:
        try:
            _store(study, path := folder / "study.toml")
            for name, task in list_code_files(table := read_toml(path)):
                task["codes"] = _place(f"tasks.{name}.codes", task["codes"], files, folder)
            validate(StudyFile, read_code_files(table, path), source=path)
            for name, task in table["tasks"].items():
                if "descriptions" in task:
                    key = f"tasks.{name}.descriptions"
                    task["descriptions"] = _place(key, task["descriptions"], files, folder)
            _confine_model(home, table.get("model", {}))
            path.write_text(tomli_w.dumps(table), encoding="utf-8")
            return load_study(path)
        except EpsiloError as error:
            raise EpsiloError(str(error).replace(f"{folder}{os.sep}", "")) from None


def _place(key: str, named: str, files: Mapping[str, BinaryIO], folder: Path) -> str:
    if (name := PureWindowsPath(named).name) not in files:  # it splits at either slash
        raise EpsiloError(
            f"{key}: {name!r} did not come with the study. Choose it among the study's other files."
        )
    # The prefix keeps it from the study's own name, and from Windows' devices.
    stored = f"{list(files).index(name)}-" + re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:]
    _store(files[name], folder / stored)
    return stored


def _confine_model(home: CoordinatorHome, model: dict[str, Any]) -> None:
    for key in _FETCHED:
        if key in model:  # even a name on the hub may lead its client to a folder here
            raise EpsiloError(
                f"model.{key}: The console reads no folder and calls no hub. Submit this study "
                "with `epsilo coordinator submit`."
            )
    if "start" in model:
        finished = {s.name: s for s in list_studies(home) if s.state == "finished"}
        if model["start"] not in finished:
            hint = suggest(model["start"], finished) if finished else "None has finished."
            raise EpsiloError(f"model.start: In the console, give a finished study's name. {hint}")
        model["start"] = str(model_folder(home, finished[model["start"]]).absolute())


def _store(upload: BinaryIO, path: Path) -> None:
    upload.seek(0)
    with path.open("wb") as file:
        shutil.copyfileobj(upload, file)

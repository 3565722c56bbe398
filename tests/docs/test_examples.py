"""Each block that is no command goes through the code that would read it."""

import ast
import re
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch

from epsilo.evaluation.verdicts import Gates, load_gates
from epsilo.models.inheritance import inherit
from epsilo.privacy.calibration import plan_study
from epsilo.records.mapping import Mapping, load_mapping
from epsilo.records.sources import Source
from epsilo.records.summary import check
from epsilo.study.loading import load_study

from .manual import BLOCKS, blocks
from .stage import STUDY, call
from encoders import save_encoder

POINTS = torch.utils.data.TensorDataset(torch.eye(4).repeat(10, 1), torch.arange(40) % 2)
READERS_OWN = {
    "make_model": lambda: torch.nn.Linear(4, 2),
    "loss": torch.nn.CrossEntropyLoss(reduction="none"),
    "train": POINTS,
    "test": POINTS,
    "ids": [number // 2 for number in range(40)],
}
"""The names that the Python blocks leave to the reader."""

TASKS = {
    "site": {"codes": "icd-o-3-site"},
    "histology": {"codes": "icd-o-3-histology"},
    "laterality": {"codes": "naaccr-laterality"},
}


def write_study(**tables):
    """Write the usual study, with further keys in its `tables`."""
    study = tomllib.loads(STUDY) | {"model": {}}
    study |= {key: study.get(key, {}) | own for key, own in tables.items()}
    Path("study.toml").write_text(tomli_w.dumps(study))
    return "study.toml"


def find(place, language):
    (block,) = (block for block in blocks(language) if block.place == place)
    return block.text


def test_no_block_is_of_a_kind_that_no_test_reads():
    known = {"sh", "powershell", "python", "toml", "csv", "text"}
    assert {block.language for block in BLOCKS} <= known
    assert [block.place for block in blocks("text")] == list(MESSAGES)


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_python_ends_with_a_result_and_the_files_that_it_names(block):
    *statements, last = ast.parse(block.text).body
    names = dict(READERS_OWN)
    exec(compile(ast.Module(statements, []), block.place, "exec"), names)
    assert eval(compile(ast.Expression(last.value), block.place, "eval"), names) is not None
    for pattern in re.findall(r'"([\w/*-]+\.[a-z]+)"', block.text):
        assert any(Path().glob(pattern)), pattern


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("block", blocks("toml"), ids=str)
def test_toml_is_a_mapping_or_gates_or_a_study_or_part_of_one(block):
    given = tomllib.loads(block.text)
    (path := Path("example.toml")).write_text(block.text, encoding="utf-8")
    if given.keys() <= Mapping.model_fields.keys():
        loaded = load_mapping(path)
    elif given.keys() <= Gates.model_fields.keys():
        loaded = load_gates(path)
    else:
        model = given.get("model", {})
        for key in model.keys() & {"encoder", "tokenizer", "embeddings"}:
            save_encoder(Path(model[key]))  # a folder of that name comes before the hub
        if "name" not in given:
            path = write_study(**fit(given))
        loaded = load_study(path)
        assert plan_study(loaded).releases
        assert (inherit(loaded) is not None) == ("start" in model)
    assert given.keys() <= loaded.model_fields_set


def fit(part):
    """Return part of a study, with the tasks that it sets targets for."""
    named = part.get("abstention", {}).get("tasks", ())
    return {"tasks": {name: TASKS[name] for name in named}} | part


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("block", blocks("csv"), ids=str)
def test_a_table_is_read_as_what_its_first_column_says(block):
    Path("example.csv").write_text(block.text, encoding="utf-8")
    header, *rows = block.text.splitlines()
    tasks = {name: TASKS[name] for name in ("site", "histology")}
    if header.startswith("code,"):
        described = {name: own | {"descriptions": "example.csv"} for name, own in tasks.items()}
        found = load_study(write_study(tasks=described)).attachments.descriptions
        assert sum(len(own) for codes in found.values() for own in codes.values()) == len(rows)
    else:
        is_linkage = header.startswith("accession,")
        source = Source.of("messages", linkage="example.csv") if is_linkage else "example.csv"
        summary = check(load_study(write_study(tasks=tasks)), source)
        assert summary.records == summary.labelled["site"] == len(rows)


def mistype_a_code():
    Path("reports.csv").write_text(find("records.md#records", "csv"), encoding="utf-8")
    write_study(tasks={"histology": TASKS["histology"]})


def mistype_a_key():
    study = find("study-file.md#the-study-file", "toml")
    Path("study.toml").write_text(study.replace("epsilon", "epsilom"), encoding="utf-8")


MESSAGES = {
    "records.md#checking-files": (mistype_a_code, 0),
    "study-file.md#the-study-file": (mistype_a_key, 2),
}


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("place", MESSAGES)
def test_a_quoted_message_is_what_check_prints(place, capsys):
    mistype, status = MESSAGES[place]
    mistype()
    assert call("epsilo check study.toml reports.csv") == status
    assert find(place, "text") in "".join(capsys.readouterr())

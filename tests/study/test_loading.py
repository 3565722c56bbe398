import math
import os
from pathlib import Path

import pytest

from epsilo.study.errors import EpsiloError
from epsilo.study.loading import load_study
from epsilo.study.schema import Study
from epsilo.study.toml_files import MAX_CHARACTERS

STUDY = """\
name = "coding"

[data]
dataset = "pathology"

[tasks.site]
codes = "icd-o-3-site"

[privacy]
epsilon = 3.0
"""
CODES = 'codes = "icd-o-3-site"'
DESCRIBED = STUDY.replace(CODES, f'{CODES}\ndescriptions = "terms.csv"')


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.toml"


def load(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return load_study(path)


def refusal(path, text, encoding="utf-8"):
    with pytest.raises(EpsiloError) as caught:
        load(path, text, encoding)
    assert all(line.startswith(f"{path}: ") for line in str(caught.value).splitlines())
    return str(caught.value)


def test_a_study_needs_only_a_name_a_dataset_a_task_and_epsilon(path):
    study = load(path, STUDY)
    assert (study.data.patient, study.data.text) == ("patient_id", "text")
    assert (study.privacy.delta, study.privacy.noise) == (1e-7, "shared")
    assert study.model.kind == "linear"
    assert study.label_columns == {"site": "site"}


def test_a_study_saved_on_windows_is_the_same_study(path):
    assert load(path, STUDY.replace("\n", "\r\n"), "utf-8-sig") == load(path, STUDY)


def test_a_study_travels_as_json_with_its_attachments(path):
    path.with_name("terms.csv").write_text("code,label\nC50,Breast\n")
    study = load(path, DESCRIBED.replace("3.0", "inf"))
    assert math.isinf(study.privacy.epsilon)
    assert Study.model_validate_json(study.model_dump_json()).model_dump() == study.model_dump()


@pytest.mark.parametrize(
    ("text", "key", "nearest"),
    [
        (STUDY.replace("epsilon", "epsilom"), "privacy.epsilom", "epsilon"),
        (STUDY.replace("[privacy]", "[privcy]"), "privcy", "privacy"),
        (STUDY.replace("codes", "code"), "tasks.site.code", "codes"),
        (STUDY + "[training]\nround = 3", "training.round", "rounds"),
        (STUDY + "[model]\nword = 3", "model.word", "words"),
        (STUDY + '[model]\nkind = "mtcnn"\nfilter = 3', "model.filter", "filters"),
    ],
)
def test_an_unknown_key_suggests_the_nearest(path, text, key, nearest):
    assert refusal(path, text) == f"{path}: {key}: Unknown key. Did you mean {nearest!r}?"


@pytest.mark.parametrize(
    ("old", "new", "key", "remedy"),
    [
        ("epsilon = 3.0", "", "privacy.epsilon", "Add it"),
        ("3.0", "0", "privacy.epsilon", "0.01, not 0"),
        ("3.0", "nan", "privacy.epsilon", "0.01, not nan"),
        ("3.0", "5000", "privacy.epsilon", "at most 1000"),
        ("3.0", '"3,0"', "privacy.epsilon", "valid number"),
        ("3.0", "3.0\ndelta = 0.5", "privacy.delta", "0.01, not 0.5"),
        ("3.0", '3.0\nnoise = "none"', "privacy.noise", "'shared', 'local' or 'central'"),
        ("3.0", '3.0\n[model]\nkind = "rnn"', "model.kind", "'linear', 'mtcnn'"),
        ("3.0", "3.0\n[training]\nrounds = -1", "training.rounds", "0, not -1"),
        ('"coding"', '"a/b"', "name", "'a/b' is not a name"),
        ('"coding"', '"coding"\nirb = 2024', "irb", "straight quotes"),
        ('"coding"', '"coding"\ntraining = 3', "training", "under a [training] heading"),
        ('"pathology"', '"pathology"\ncohorts = 2024', "data.cohorts", "square brackets"),
        ("icd-o-3-site", "icdo3-site", "tasks.site.codes", "Did you mean 'icd-o-3-site'?"),
        ('"icd-o-3-site"', '["a", "A "]', "tasks.site.codes", "Remove one"),
        ('"icd-o-3-site"', '["a"]', "tasks.site.codes", "List from 2"),
        (CODES, f'{CODES}\nedition = "2"', "tasks.site", "The built-in one is '3.2'"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy(path, old, new, key, remedy):
    message = refusal(path, STUDY.replace(old, new))
    assert message.startswith(f"{path}: {key}: ")
    assert remedy in message


def test_several_mistakes_are_named_at_once(path):
    keys = [line.split(": ")[1] for line in refusal(path, "").splitlines()]
    assert keys == ["name", "data", "tasks", "privacy"]


def test_a_task_cannot_read_the_patient_column(path):
    text = STUDY.replace(CODES, f'{CODES}\ncolumn = "Patient_ID"')
    assert "'site' is named like the patient or text column" in refusal(path, text)


@pytest.mark.parametrize(
    "line", ["delta = 0,001", "noise = \u201clocal\u201d", "delta\xa0= 1e-5", r'a = "C:\data"']
)
def test_bad_toml_is_quoted_with_its_line_number(path, line):
    message = refusal(path, f"{STUDY}{line}\n")
    assert "line 11" in message
    assert repr(line) in message


def test_a_file_that_is_no_study_is_refused(path):
    with pytest.raises(EpsiloError, match="Check the path"):
        load_study(path)
    assert "Is it the data?" in refusal(path, "#" * (MAX_CHARACTERS + 1))
    assert "Not valid TOML" in refusal(path, STUDY + "delta = [")


def test_the_start_folder_is_relative_to_the_study(path):
    study = load(path, STUDY + '[model]\nstart = "earlier"')
    assert Path(study.model.start) == path.with_name("earlier")


def test_a_folder_without_a_tokenizer_is_named(path):
    path.with_name("words").mkdir()
    text = STUDY + '[model]\nkind = "mtcnn"\ntokenizer = "words"'
    assert "model.tokenizer: Cannot load 'words'" in refusal(path, text)


@pytest.mark.parametrize(
    "terms",
    [
        "code,label\nC500,Nipple\nC50.9, Breast \nC34,Lung\n8500,Ductal\nC61,\n",
        "Topography;Kind;Label\nC500;a;Nipple\nC50.9;b;Breast\nC34;a;Lung\n",
        "label,code\nNipple,C500\nBreast,C50.9\nLung,C34\n",
    ],
)
def test_descriptions_gather_the_wordings_of_the_tasks_codes(path, terms):
    path.with_name("terms.csv").write_text(terms)
    described = load(path, DESCRIBED).attachments.descriptions
    assert described == {"site": {"C50": ("Nipple", "Breast"), "C34": ("Lung",)}}


@pytest.mark.parametrize(
    ("terms", "remedy"),
    [
        (None, "Check the path"),
        ("code,wording\nC50,Breast\n", "No column is named 'label'"),
        ("code,label\n8500,Ductal\n", "No row describes a code of this task"),
    ],
)
def test_unusable_descriptions_name_both_files(path, terms, remedy):
    file = path.with_name("terms.csv")
    if terms is not None:
        file.write_text(terms)
    message = refusal(path, DESCRIBED)
    assert f"tasks.site.descriptions: {file}: " in message
    assert remedy in message


@pytest.mark.skipif(not os.environ.get("EPSILO_DATA"), reason="EPSILO_DATA is not set")
@pytest.mark.parametrize("name", ["tcga-coding", "naaccr-coding", "medquad"])
def test_the_reference_studies_load_unchanged(name):
    study = load_study(Path(os.environ["EPSILO_DATA"], "..", "studies", f"{name}.toml"))
    assert study.name == name
    for task, wordings in study.attachments.descriptions.items():
        assert 50 < len(wordings) <= len(study.tasks[task].code_list.codes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_study_may_be_saved_as_windows_saves_it(path, encoding):
    path.write_text(f'purpose = "Côlon"\n{STUDY}', encoding=encoding, newline="\r\n")
    assert load_study(path).purpose == "Côlon"

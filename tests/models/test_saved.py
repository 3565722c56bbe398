import json

import pytest

from epsilo.evaluation.prediction import Predictor
from epsilo.models.saved import load_model
from epsilo.study.errors import EpsiloError

from builders import MODELS, make_model, make_reports


@pytest.fixture
def folder(tmp_path):
    make_model(purpose="<script>|*").save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("kind", MODELS)
def test_a_saved_model_gives_the_same_codes(tmp_path, kind):
    (model := make_model(kind)).save(tmp_path / "model")
    loaded, texts = load_model(tmp_path / "model"), make_reports(20, seed=1)["text"]
    assert loaded.sha256 == model.sha256
    tasks = list(model.study.tasks)
    assert Predictor(loaded).predict(texts)[tasks].equals(Predictor(model).predict(texts)[tasks])


def test_the_card_states_the_guarantee_for_each_observer_and_keeps_text_as_text(folder):
    card = (folder / "card.md").read_text(encoding="utf-8")
    assert "| The coordinator | 3 |" in card
    assert "| The public, for a patient in two registries | 6.707 |" in card
    assert r"\<script\>\|\*" in card


def test_a_model_is_never_saved_over_another(folder):
    with pytest.raises(EpsiloError, match="model"):
        make_model().save(folder)


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_refused(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-1] + b"?")
    with pytest.raises(EpsiloError, match="damaged"):
        load_model(folder)
    (folder / name).unlink()
    with pytest.raises(EpsiloError, match=name):
        load_model(folder)


def test_a_newer_format_asks_for_an_upgrade(folder):
    record = json.loads((path := folder / "model.json").read_bytes())
    path.write_text(json.dumps(record | {"format": 2}))
    with pytest.raises(EpsiloError, match="Upgrade"):
        load_model(folder)

import json

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch

from epsilo.client import registry
from epsilo.client.removal import remove_patient
from epsilo.evaluation.prediction import Predictor
from epsilo.models.design import build_coder, require_usable, sketch_blueprint
from epsilo.models.saved import load_model
from epsilo.models.transformer import TransformerCoder
from epsilo.privacy.policy import Refusal
from epsilo.protocol.messages import Round
from epsilo.server.studies import wait
from epsilo.server.submission import submit
from epsilo.simulation import sweep
from epsilo.study.encoders import FAMILIES
from epsilo.study.errors import EpsiloError
from epsilo.study.loading import load_study

from builders import (
    MODELS,
    add_patient,
    exact_blueprint,
    gradients_at,
    hold,
    make_reports,
    make_study,
)
from encoders import attach_encoder, save_encoder
from federations import Consortium, propose

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def write_study(folder, model, training="rounds = 2"):
    (path := folder / "study.toml").write_text(
        f"name = 'trial'\ndata.dataset = 'pathology'\ntasks.site.codes = 'icd-o-3-site'\n"
        f"privacy = {{epsilon = 8, delta = 1e-5}}\nmodel = {{{model}}}\ntraining = {{{training}}}"
    )
    return path


@pytest.mark.parametrize("train", ["head", "lora", "all"])
def test_registries_train_an_encoder_from_a_folder_that_only_the_coordinator_has(tmp_path, train):
    save_encoder(tmp_path / "encoder", "big_bird")
    model = f"kind = 'transformer', encoder = 'encoder', chunk = 64, train = '{train}'"
    study, consortium = load_study(write_study(tmp_path, model)), Consortium(tmp_path, patients=5)
    (tmp_path / "encoder").rename(tmp_path / "gone")
    home, held = consortium.homes["a"], set()

    def watch(name, request, reply):
        held.update(
            path for kind in ("cache", "frozen") for path in home.folder.glob(f"{kind}/**/*")
        )
        assert all(path.stat().st_mode & 0o077 == 0 for path in held if path.exists())
        return reply

    assert consortium.train(study, meddle=watch).state == "finished"
    assert ("vectors.npy" in {path.name for path in held}) == (train == "head")
    assert any(path.parent.name == "frozen" for path in held) == (train != "all")
    assert not any(path.exists() for path in held)

    model = load_model(wait(consortium.hub, "trial"))
    public, saved = (
        safetensors.torch.load(study.attachments.weights),
        model.coder.encoder.state_dict(),
    )
    assert all(torch.equal(saved[name].cpu(), public[name]) for name in public) == (train != "all")
    assert Predictor(model).predict(["left lung"])["site"][0].startswith("C")


def test_records_are_tokenised_and_encoded_once_until_a_patient_is_removed(tmp_path, monkeypatch):
    consortium, reads = Consortium(tmp_path, "a", patients=12), []
    home, read = consortium.homes["a"], TransformerCoder.read
    monkeypatch.setattr(TransformerCoder, "read", lambda *given: reads.append(1) or read(*given))
    monkeypatch.setattr(registry, "rehearse", lambda *given: None)
    proposal, by_round = submit(consortium.hub, make_study(model=MODELS["head"])), []

    def watch(name, request, reply):
        if request.metadata.message_type == Round.KIND:
            by_round.append(len(reads))
            if len(by_round) == 4:
                remove_patient(home, make_reports(12, seed=1)["patient_id"][0])
                assert not list((home.folder / "cache").iterdir())
        return reply

    consortium.conduct(proposal, watch)
    assert (np.diff(by_round) > 0).tolist()[:4] == [False, True, False, True]


def test_frozen_weights_must_be_those_that_the_study_names(tmp_path):
    consortium = Consortium(tmp_path, "a")
    proposal = submit(consortium.hub, make_study(model=MODELS["head"]))
    assert propose(consortium.homes["a"], proposal) == Refusal.MALFORMED


@pytest.mark.parametrize(
    "key", ["auto_map", "_attn_implementation", "attn_implementation", "quantization_config"]
)
def test_an_encoder_that_could_bring_code_is_refused(key):
    with pytest.raises(ValueError, match="code of its own"):
        make_study(attachments={"encoder": json.dumps({"model_type": "bert", key: "a/b"})})


@pytest.mark.parametrize(
    "configuration",
    [
        {"model_type": "dpt", "backbone": "a/b"},
        {"model_type": "yoso"},
        {"model_type": "modernbert", "rope_parameters": {"all": {"rope_type": "dynamic"}}},
    ],
)
def test_an_encoder_that_could_fetch_or_remember_is_refused(configuration):
    with pytest.raises(ValueError, match="An encoder m"):
        make_study(attachments={"encoder": json.dumps(configuration)})


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_keeps_patients_apart(family):
    study = make_study(model=MODELS["lora"] | {"encoder": family})
    require_usable(study)
    holdings = hold(study, add_patient(make_reports(3), ["lung"], site="C34"))
    source = gradients_at(holdings, exact_blueprint(holdings), lambda rng, n: rng.normal(0, 0.1, n))
    alone = [source(np.array([patient]), bound=1) for patient in (3, 2, 1, 0)]
    assert source.fault is None
    np.testing.assert_allclose(source(np.arange(4), bound=1), sum(alone), atol=1e-12)


def test_an_encoder_that_cannot_read_a_chunk_is_refused():
    with pytest.raises(EpsiloError, match="smaller model or chunk"):
        require_usable(make_study(model=MODELS["head"] | {"chunk": 500, "max_tokens": 500}))


def test_a_token_that_the_encoder_lacks_never_reaches_it(monkeypatch):
    """Only a report whose chunks differ in length is padded, so a rehearsal may not be."""
    study = make_study(model=MODELS["head"])
    coder = build_coder(study, sketch_blueprint(study))
    monkeypatch.setattr(coder.encoder.config, "pad_token_id", -1)
    assert coder.cut(np.ones(70, int))[1].all()
    with pytest.raises(IndexError, match="lacks a token"):
        coder.cut(np.ones(71, int))


def test_an_encoder_that_remembers_reports_is_refused(monkeypatch):
    study = make_study(model=MODELS["big_bird"])
    require_usable(study)
    monkeypatch.setattr("epsilo.models.transformer._shortest", lambda config: 1)
    with pytest.raises(EpsiloError, match="depends on those before it"):
        require_usable(study)


@pytest.mark.parametrize("kind", ["mtcnn", "hisan"])
def test_a_coder_starts_from_a_public_models_embeddings(tmp_path, kind):
    save_encoder(tmp_path / "encoder")
    study = load_study(write_study(tmp_path, f"kind = '{kind}', embeddings = 'encoder'"))
    ours = build_coder(study, sketch_blueprint(study)).lexicon.weight.detach()
    public = safetensors.torch.load(attach_encoder("bert")["weights"])
    theirs = public["embeddings.word_embeddings.weight"][: len(ours)]
    assert np.corrcoef(ours.flatten(), (theirs - theirs.mean(dim=0)).flatten())[0, 1] > 0.999
    assert Consortium(tmp_path, "a", patients=3).train(study).state == "finished"


def test_minilm_learns_under_privacy(tmp_path):
    model = f"kind = 'transformer', encoder = '{MINILM}', max_tokens = 30"
    try:
        study = load_study(write_study(tmp_path, model, "rounds = 15"))
    except EpsiloError:
        pytest.skip("the Hugging Face hub cannot be reached")
    organs = {"C50": "breast", "C34": "lung", "C61": "prostate", "C64": "kidney"}
    unseen = {"C50": "mammary gland", "C34": "bronchus", "C61": "prostatic", "C64": "renal pelvis"}
    for name, words, copies in ("train", organs, 60), ("test", unseen, 1):
        rows = [
            (f"{name}{n}{c}", f"{w} tumor {n}", c) for c, w in words.items() for n in range(copies)
        ]
        pl.DataFrame(rows, ["patient_id", "text", "site"], orient="row").write_csv(
            tmp_path / f"{name}.csv"
        )
    results = sweep(
        study, tmp_path / "train.csv", tmp_path / "test.csv", baselines=False, registries=2
    )
    assert results.runs["accuracy"][0] == 1

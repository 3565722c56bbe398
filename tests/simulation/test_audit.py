import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from epsilo.evaluation import load
from epsilo.privacy import gate
from epsilo.privacy.mechanisms import BUILT_IN, Mechanism
from epsilo.privacy.policy import Refusal
from epsilo.server.studies import wait
from epsilo.server.submission import submit
from epsilo.simulation.audit import audit, refute
from epsilo.simulation.contract import check_mechanism, check_model, check_strategy
from epsilo.study.errors import EpsiloError

from builders import make_study
from federations import Consortium, propose


def test_the_bound_is_the_papers_own_example():
    assert refute(100_000, 1510, 1439, delta=1e-5, level=0.05) == pytest.approx(2.675, abs=0.01)
    assert refute(1000, 100, 50, delta=1e-5, level=0.05) == 0


def test_the_default_plan_stands_and_the_bound_is_of_use():
    found = audit(make_study(training={}), registries=3)
    assert 0.4 * 3 <= found.epsilon_lower_bound <= found.epsilon_claimed <= 3
    assert not found.refuted


@pytest.mark.parametrize("fault", ["noise", "clipping"])
def test_cutting_the_noise_and_clipping_by_record_each_trip_the_audit(fault):
    assert audit(make_study(), fault=fault, registries=3).refuted


def test_missing_masks_trip_the_audit_for_the_coordinator_alone(monkeypatch):
    monkeypatch.setattr("epsilo.client.rounds.add_masks", lambda *given, **named: None)
    views = audit(make_study(), registries=12, canaries=30_000).observers
    assert views["public"].epsilon_lower_bound < 3 < views["coordinator"].epsilon_lower_bound


def test_with_central_noise_the_coordinator_is_promised_nothing_and_learns_everything():
    found = audit(make_study(privacy={"epsilon": 1, "noise": "central"}), canaries=10_000)
    assert math.isinf(found.observers["coordinator"].epsilon_claimed)
    assert found.observers["coordinator"].epsilon_lower_bound > 4.4  # every guess is right
    assert not found.refuted


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_mechanism_meets_the_contract(name):
    refused = {"laplace": {"shared"}, "banded": {"central"}}.get(name, set())
    assert set(check_mechanism(name)) == {"shared", "local", "central"} - refused


def test_the_contract_fails_what_is_wrong(monkeypatch):
    with pytest.raises(EpsiloError, match="less than or equal to 1"):
        check_mechanism(Mechanism(length=lambda norm: norm))
    monkeypatch.setattr(gate.Gate, "_sum", lambda _, own, source, sample: source(sample, bound=9))
    with pytest.raises(EpsiloError, match="refutes"):
        check_mechanism(Mechanism())


def around(*layers):
    return lambda vocabulary: nn.Sequential(nn.EmbeddingBag(vocabulary, 8), *layers)


class Tied(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.words, self.back = nn.EmbeddingBag(vocabulary, 8), nn.Linear(8, vocabulary)
        self.back.weight = self.words.weight

    def forward(self, tokens):
        return self.back(nn.functional.relu(self.words(tokens) + 0.5, inplace=True))


class Counting(nn.Module):
    def forward(self, vectors):
        self.seen = getattr(self, "seen", 0) + 1
        return vectors * self.seen


class Clamping(nn.Linear):
    def forward(self, vectors):
        self.weight.data.clamp_(-9, 9)
        return super().forward(vectors)


def test_tied_weights_in_place_relu_and_dropout_are_handled():
    check_model(Tied)
    check_model(around(nn.Dropout(), nn.ReLU(inplace=True)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (around(nn.BatchNorm1d(8)), r"Layer '1' \(BatchNorm1d\)"),
        (around(Counting()), "in two ways"),
        (lambda vocabulary: nn.EmbeddingBag(vocabulary, 8, max_norm=99), "has max_norm"),
        (around(Clamping(8, 8)), "'1.weight' changes"),
        (lambda vocabulary: nn.EmbeddingBag(vocabulary, 8).bfloat16(), "not float32"),
        (lambda vocabulary: nn.Embedding(vocabulary, 8), "gives no module"),
    ],
)
def test_a_module_that_mixes_patients_is_refused_by_name(model, message):
    with pytest.raises(EpsiloError, match=message):
        check_model(model)


def test_the_examples_install_meet_their_contracts_and_run_where_allowed(tmp_path, monkeypatch):
    source = shutil.copytree(
        Path(__file__).parents[2] / "examples" / "plugins", tmp_path / "source"
    )
    install = "pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--target"
    subprocess.run([sys.executable, "-m", *install, tmp_path / "site", source], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert len(check_mechanism("psac")) == 3
    check_strategy("clipped-mean", slack=2)
    check_model("mean-of-words", width=8)

    study = make_study(
        model={"kind": "plugin", "name": "mean-of-words", "words": 100},
        privacy={"epsilon": 3, "delta": 1e-5, "noise": "local", "mechanism": "psac"},
        training={"rounds": 2, "strategy": "clipped-mean"},
    )
    consortium = Consortium(tmp_path, plugins=["psac"])
    assert propose(consortium.homes["a"], first := submit(consortium.hub, study)) == Refusal.PLUGIN
    assert consortium.conduct(first).state == "failed"
    assert consortium.spent() == [0, 0]
    for home in consortium.homes.values():
        home.set_policy(plugins=["psac", "mean-of-words"])
    assert consortium.train(study).state == "finished"
    predictor = load(wait(consortium.hub, "trial"))
    assert predictor.predict(["left lung"])["site"].str.starts_with("C").all()
    assert isinstance(predictor.model.coder.module.words, torch.nn.EmbeddingBag)

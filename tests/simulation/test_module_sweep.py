import math
import runpy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

from epsilo.protocol.flower import strategy
from epsilo.simulation import simulate
from epsilo.study.errors import EpsiloError

INPUTS = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
LINE = TensorDataset(INPUTS, INPUTS @ torch.tensor([[1.0], [-2.0], [0.5]]))


def make_line():
    return nn.Linear(3, 1)


def squared_error(outputs, targets):
    return (outputs - targets).square().sum(dim=1)


@pytest.mark.long
def test_the_digits_example_learns_and_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = Path(__file__).parents[2] / "examples" / "digits.py"
    accuracy = runpy.run_path(str(example))["results"].summary()["accuracy"]
    assert 0.8 < accuracy[0] < accuracy[-1]
    assert (tmp_path / "digits.png").stat().st_size > 10_000


def test_a_regression_is_scored_by_its_loss_and_its_weights_are_saved(tmp_path):
    options = {"epsilons": [math.inf], "registries": 2, "learning_rate": 0.1, "rounds": 80}
    results = simulate(make_line, squared_error, LINE, LINE, out=tmp_path, **options)
    assert results.metrics == ["loss"]
    assert results.runs["loss"][0] < 0.01
    saved = tmp_path / "models" / "epsilon-inf-shared-1" / "model.safetensors"
    safetensors.torch.load_model(model := make_line(), saved)
    assert model.weight[0].tolist() == pytest.approx([1, -2, 0.5], abs=0.1)
    assert (tmp_path / "report.html").exists()


def test_a_patients_records_stay_at_one_registry():
    options = {"epsilons": [1], "baselines": False, "rounds": 1, "registries": 4}
    results = simulate(make_line, squared_error, LINE, LINE, patients=[*range(20)] * 10, **options)
    assert list(results.patients.values()) == [5] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"make_model": make_line()}, "function that makes the model"),
        ({"patients": [1, 2]}, "each of the 200"),
        ({"train": TensorDataset(INPUTS)}, r"\(input, target\)"),
        ({"test": []}, "empty"),
        ({"epsilons": [-1]}, "epsilon"),
        ({"split": "labels:1"}, "one class as each target"),
        ({"vary": {"model.kind": ["mtcnn"]}}, "model: Unknown key"),
        ({"round": 3}, "Did you mean 'rounds'"),
    ],
)
def test_a_mistake_is_named(change, message):
    given = {"make_model": make_line, "loss": squared_error, "train": LINE, "test": LINE}
    with pytest.raises(EpsiloError, match=message):
        simulate(**given | change)


def test_a_module_takes_scenarios_plug_ins_and_the_membership_test():
    def make_classifier():
        return nn.Linear(3, 2)

    classes = TensorDataset(INPUTS, (INPUTS[:, 0] > 0).long())
    given = make_classifier, nn.CrossEntropyLoss(reduction="none"), classes, classes
    options = {"epsilons": [math.inf], "noises": ["local"], "baselines": False, "rounds": 10}
    options |= {"held_by": ["a", "b", "c", "a"] * 50, "held_back": 0.2, "membership": True}
    options |= {"strategy": strategy.FedAvg(), "faulty": ["none", "labels"], "registries": 2}
    runs = simulate(*given, split=["column", "labels:1"], **options).runs
    assert runs["registries"].to_list() == [3, 3, 2, 2]
    assert runs["loss"][0] < runs["loss"][1]
    assert runs["membership_auc"].is_between(0.3, 0.7).all()

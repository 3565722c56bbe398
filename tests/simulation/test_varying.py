import logging
import math
import shlex
from pathlib import Path

import polars as pl
import pytest

from epsilo.cli.main import app
from epsilo.models.saved import load_model
from epsilo.simulation import load_results, sweep
from epsilo.simulation.varying import read_variations, write_value
from epsilo.study.errors import EpsiloError

from builders import MODELS, make_reports, make_study

STUDY = """
name = "small"
data.dataset = "pathology"
tasks.site.codes = "icd-o-3-site"
training.rounds = 2
privacy = {epsilon = 3, delta = 1e-5}
"""


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("linear, mtcnn", ["linear", "mtcnn"]),
        ("1,0.5,1e-5,inf,true,none", [1, 0.5, 1e-5, math.inf, True, None]),
        ("[3,4],[5]", [[3, 4], [5]]),
        ('"a,b","8","none",a=b', ["a,b", "8", "none", "a=b"]),
        ('{kind="mtcnn",widths=[1,2]},{}', [{"kind": "mtcnn", "widths": [1, 2]}, {}]),
    ],
)
def test_values_are_read_and_written_back(typed, values):
    assert read_variations([f"key={typed}"]) == {"key": values}
    assert read_variations([f"key={','.join(map(write_value, values))}"]) == {"key": values}


@pytest.mark.parametrize("typed", [["key"], ["key="], ["=1"], ["key=[1,2"], ["a=1", "a=2"]])
def test_a_malformed_variation_is_refused(typed):
    with pytest.raises(EpsiloError, match="--vary"):
        read_variations(typed)


def test_each_variant_trains_and_saves_its_own_study(run, tmp_path):
    vary = {"model.kind": ["linear", "mtcnn"], "privacy.epsilon": [1, 8]}
    study, out = make_study(model=MODELS["mtcnn"], training={"rounds": 1}), tmp_path / "out"
    results = run(study, make_reports(40), vary=vary, registries=1, baselines=True, out=out)
    rows = pl.read_csv(out / "results.csv").filter(task="site")[
        "model.kind", "epsilon", "model_folder"
    ]
    assert len(rows) == 4
    for kind, epsilon, folder in rows.rows():
        saved = load_model(out / "models" / folder).study
        assert (saved.model.kind, saved.privacy.epsilon, saved.model.words) == (kind, epsilon, 150)
        assert saved.attachments.descriptions == study.attachments.descriptions
    assert set(results.baselines["model.kind"]) == {"linear", "mtcnn"}


def test_a_varied_path_is_relative_to_the_study_file(tmp_path):
    (study := tmp_path / "study.toml").write_text(STUDY)
    (tmp_path / "terms.csv").write_text("code,label\nC50,breast\n")
    make_reports(40).write_parquet(train := tmp_path / "train.parquet")
    vary = {"tasks.site.descriptions": [None, "terms.csv"]}
    runs = sweep(study, train, vary=vary, baselines=False, out=tmp_path / "out").runs
    saved = [load_model(tmp_path / "out" / "models" / name).study for name in runs["model_folder"]]
    assert [own.attachments.descriptions for own in saved] == [{}, {"site": {"C50": ("breast",)}}]


def test_a_refused_combination_is_reported_before_any_run_and_left_out(run, tmp_path, caplog):
    def progress(what, done, total):
        assert "Left out: training.strategy=krum, privacy.noise=shared" in caplog.text

    options = {"noises": ["shared", "local"], "strategy": ["nesterov", "krum"], "baselines": True}
    with caplog.at_level(logging.WARNING, "epsilo"):
        results = run(make_study(), make_reports(30), registries=4, progress=progress, **options)
    assert len(results.summary()) == 3
    results.write(tmp_path / "out")
    assert "Use local noise" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"training.round": [1, 2]}, "Did you mean 'rounds'"),
        ({"training.rounds": [1, -1]}, "With training.rounds=-1: training.rounds"),
        ({"model.kind": ["linear", "mtcn"]}, "Unknown kind"),
        ({"training.strategy": ["nesterov", "krum"]}, "Use local noise"),
        ({"training.strategy": ["crum"], "privacy.noise": ["local"]}, "Did you mean 'krum'"),
        ({"name.first": [1]}, "not a table"),
        ({"split": ["even"]}, "--split"),
        ({"training.rounds": []}, "vary"),
    ],
)
def test_a_value_that_is_refused_in_every_combination_is_a_mistake(run, vary, message):
    with pytest.raises(EpsiloError, match=message):
        run(make_study(), make_reports(30), vary=vary)


def test_the_recorded_command_repeats_the_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my study.toml").write_text(STUDY)
    make_reports(60).write_csv("reports.csv")
    command = (
        "simulate 'my study.toml' --train reports.csv --split sizes:0.5 --registries 2 --seed 7 "
        "--vary training.clip=0.1,1 --faulty labels --no-baselines --workers 1"
    )
    app(shlex.split(command), standalone_mode=False)
    first = load_results("sweep")
    app([*shlex.split(first.outline.recipe.call)[1:], "--out", "again"], standalone_mode=False)
    assert first.runs.drop("seconds").equals(load_results("again").runs.drop("seconds"))
    assert len(first.runs) == 2
    figures = (Path(out, "figures", "summary.svg").read_bytes() for out in ("sweep", "again"))
    assert len(set(figures)) == 1

import math

import numpy as np
import polars as pl
import pytest

from epsilo.models.saved import load_model
from epsilo.models.weights import read_weights
from epsilo.simulation import sweep
from epsilo.study.errors import EpsiloError

from builders import EACH_KIND, MODELS, make_reports, make_study


@pytest.mark.parametrize("kind", EACH_KIND)
def test_without_noise_six_registries_train_the_pooled_model(run, tmp_path, kind):
    def train(registries):
        out, study = tmp_path / f"of-{registries}", make_study(model=MODELS[kind])
        run(study, make_reports(90), epsilons=[math.inf], registries=registries, out=out)
        return read_weights(load_model(out / "models" / "epsilon-inf-shared-1").coder)

    pooled, shared = train(1), train(6)
    assert np.count_nonzero(pooled) > len(pooled) / 2
    np.testing.assert_allclose(shared, pooled, atol=1e-4)


def test_accuracy_rises_with_epsilon_and_no_run_overspends(run):
    study = make_study(model={}, training={"rounds": 15})
    options = {"epsilons": [0.3, 8], "noises": ["shared", "local", "central"]}
    results = run(study, make_reports(800), make_reports(300, seed=1), **options)
    assert (results.runs["epsilon_spent"] <= results.runs["epsilon"]).all()
    assert (results.runs["epsilon_spent"] > 0.99 * results.runs["epsilon"]).all()
    accuracy = {(noise, e): a for noise, e, _, a, *_ in results.summary().iter_rows()}
    assert all(accuracy[noise, 8] > accuracy[noise, 0.3] + 0.05 for noise in options["noises"])
    assert accuracy["shared", 8] > max(0.66, accuracy["local", 8])


@pytest.mark.long
def test_the_convolutional_coder_learns_under_privacy(run):
    model = MODELS["mtcnn"] | {"embedding": 16, "filters": 32, "widths": [1, 2], "words": 500}
    study = make_study(
        tasks={"site": {"codes": "icd-o-3-site"}},
        model=model,
        training={"rounds": 60, "sampling_rate": 0.15},
        attachments={},
    )
    train, test = (
        make_reports(size, seed).unique("patient_id", keep="first", maintain_order=True)
        for seed, size in enumerate([4000, 500])
    )
    results = run(study, train, test, epsilons=[8], registries=2)
    commonest = test["site"].value_counts()["count"].max() / len(test)
    assert results.runs["accuracy"][0] > 2 * commonest


def test_a_seed_repeats_a_sweep_and_repeats_differ(run):
    def accuracies(seed):
        return run(make_study(), make_reports(100), repeats=2, seed=seed).runs["accuracy"].to_list()

    first = accuracies(0)
    assert first == accuracies(0) != accuracies(1)
    assert first[:4] != first[4:]


@pytest.mark.parametrize("kind", EACH_KIND)
def test_thirty_patients_who_are_seldom_sampled_finish_at_full_cost(run, kind):
    study = make_study(model=MODELS[kind], training={"rounds": 4, "sampling_rate": 0.01})
    results = run(study, make_reports(30), epsilons=[1], registries=2)
    assert results.runs["epsilon_spent"][0] == pytest.approx(1, abs=0.01)
    assert results.runs["accuracy"].is_finite().all()


def test_registries_that_lack_classes_share_one_model_and_undefined_figures_say_so(run, tmp_path):
    reports = make_reports(200)
    home = pl.when(pl.col("site") == "C50").then(pl.lit("<b>breast")).otherwise(pl.lit("=others"))
    reports = reports.with_columns(registry=home)
    test = reports.filter(registry="=others").with_columns(laterality=None)
    out = tmp_path / "sweep"
    results = run(make_study(), reports, test, registry_column="registry", baselines=True, out=out)
    undefined = results.by_registry.filter(pl.col("accuracy").is_null())
    assert undefined["registry"].value_counts(sort=True).rows() == [
        ("<b>breast", 4),
        ("=others", 1),
    ]
    assert results.baselines["baseline"].unique().sort().to_list() == ["alone", "pooled"]
    page = (out / "report.html").read_text(encoding="utf-8")
    assert ">undefined<" in page
    assert "&lt;b&gt;breast" in page
    assert "://" not in page
    assert "'=others" in (out / "baselines.csv").read_text()


def test_a_label_that_the_model_cannot_predict_counts_as_wrong(run):
    reports = make_reports(60)
    results = run(make_study(), reports, reports.with_columns(site=pl.lit("nonsense")))
    assert results.runs.filter(task="site")["accuracy"].to_list() == [0]


def test_adapting_helps_a_registry_on_its_own_patients(run):
    options = {"epsilons": [0.5], "registry_column": "registry", "adapt": True}
    study = make_study(model={}, training={"rounds": 10})
    train, test = make_reports(600, registries=2), make_reports(300, seed=1, registries=2)
    scores = run(study, train, test, **options).by_registry
    assert scores["adapted_accuracy"].mean() > scores["accuracy"].mean() + 0.03


def test_an_interrupted_sweep_keeps_its_finished_runs_and_is_never_overwritten(run, tmp_path):
    def interrupt(title, done, total):
        if title.startswith("epsilon-8"):
            raise KeyboardInterrupt

    out = tmp_path / "sweep"
    with pytest.raises(KeyboardInterrupt):
        run(make_study(), make_reports(60), epsilons=[1, 8], out=out, progress=interrupt)
    kept = (out / "results.csv").read_text()
    assert set(pl.read_csv(kept.encode())["epsilon"]) == {1}
    assert load_model(out / "models" / "epsilon-1-shared-1").provenance.kind == "simulated"
    assert "stopped early" in (out / "report.html").read_text(encoding="utf-8")
    with pytest.raises(EpsiloError, match="sweep"):
        run(make_study(), make_reports(60), out=out)
    assert (out / "results.csv").read_text() == kept


def test_the_default_coder_meets_its_figures_on_real_reports(public_data):
    reports = public_data / "tcga-reports"
    results = sweep(
        public_data.parent / "studies" / "tcga-coding.toml",
        reports / "train.parquet",
        registry_column="registry",
        baselines=False,
    )
    _, _, spent, accuracy, macro_f1, *_ = results.summary().row(0)
    assert spent <= 3
    assert accuracy > 0.83
    assert macro_f1 > 0.48

import math

import numpy as np
import polars as pl
import pytest

from epsilo.records.patients import Grouping
from epsilo.simulation.membership import separate
from epsilo.simulation.scenarios import Population, Scenario, allot
from epsilo.study.errors import EpsiloError

from builders import make_reports, make_study

SITE = {"tasks": {"site": {"codes": "icd-o-3-site"}}, "attachments": {}}


def populate(prefix, patients=2000):
    """Each patient has two records, and one of five labels."""
    grouping = Grouping.of(pl.Series([f"{prefix}{n // 2}" for n in range(2 * patients)]))[0]
    return Population(grouping, None, lambda task: grouping.owners % 5)


def deal(split, **more):
    scenario = Scenario(split=split, registries=4, **more)
    return allot(populate("train"), populate("test"), scenario, seed=0)


def count_labels(dealt):
    return np.array([np.bincount(own // 2 % 5, minlength=5) for own in dealt.values()]) / 800


@pytest.mark.parametrize("split", ["even", "sizes:0.01", "sizes:1", "labels:0.01", "labels:1"])
def test_every_patient_is_dealt_once_and_whole(split):
    allotment = deal(split)
    assert sorted(np.concatenate(list(allotment.training.values()))) == list(range(4000))
    assert sum(allotment.patients.values()) == 2000


def test_label_skew_follows_its_concentration_and_the_test_file_shares_it():
    skewed, mild = deal("labels:0.1"), deal("labels:1000")
    assert count_labels(skewed.training).max(axis=0).mean() > 0.7
    np.testing.assert_allclose(count_labels(mild.training), 0.25, atol=0.03)
    np.testing.assert_allclose(count_labels(skewed.training), count_labels(skewed.testing))


def test_size_skew_leaves_no_registry_empty():
    sizes = list(deal("sizes:0.05").patients.values())
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] > 1000
    assert sizes[-1] >= 1


def test_a_smaller_share_is_part_of_a_larger_one_and_is_scored_alike():
    half, quarter = deal("even", share=0.5), deal("even", share=0.25)
    assert sum(quarter.patients.values()) == 500
    assert all(set(quarter.training[name]) < set(half.training[name]) for name in half.training)
    assert sum(map(len, quarter.testing.values())) == 4000


def test_a_registry_that_label_skew_leaves_empty_takes_part(run):
    study, options = make_study(**SITE), {"baselines": True, "membership": True}
    reports = make_reports(60).with_columns(site=pl.lit("C50"))
    results = run(study, reports, split="labels:0.01:site", registries=3, **options)
    assert 0 in results.patients.values()
    assert len(results.baselines) == 4


def test_a_drop_out_costs_a_masked_round_and_sends_no_more(run):
    study = make_study(**SITE, training={"rounds": 6})
    options = {"noises": ["shared", "local"], "registries": 4, "drop_outs": [0, 2]}
    summary = run(study, make_reports(100), **options).summary()
    assert summary["rounds_lost"].to_list() == [0, 0, 2, 0]
    assert (summary["bytes_sent"][2:] < summary["bytes_sent"][:2]).all()
    assert summary["epsilon_spent"].n_unique() == 1


def test_the_median_withstands_a_faulty_registry_and_the_mean_does_not(run):
    study = make_study(**SITE, model={"words": 400}, training={"rounds": 8})
    options = {"epsilons": [math.inf], "noises": ["local"], "strategy": ["fedavg", "median"]}
    faults = ["none", "labels", "reversed"]
    runs = run(study, make_reports(400), registries=3, faulty=faults, **options).runs
    accuracy = {(s, f): a for s, f, a in runs["training.strategy", "faulty", "accuracy"].rows()}
    assert accuracy["fedavg", "reversed"] < 0.2 < 0.5 < accuracy["median", "reversed"]
    assert accuracy["fedavg", "labels"] < accuracy["fedavg", "none"]


def test_a_registry_that_is_left_out_is_still_scored(run, tmp_path):
    breast = pl.when(pl.col("site") == "C50").then(pl.lit("$\\x$<b>")).otherwise(pl.lit("rest"))
    reports = make_reports(200).with_columns(registry=breast)
    options = {"epsilons": [math.inf], "registry_column": "registry", "leave_one_out": True}
    results = run(make_study(**SITE), reports, out=(out := tmp_path / "out"), **options)
    assert results.runs["registries"].to_list() == [2, 1, 1]
    row = pl.read_csv(out / "tables" / "leave-one-out.csv").row(0, named=True)
    assert (row["without"], row["own_without"]) == ("$\\x$<b>", 0)
    assert row["own_with"] > 0.8
    assert "$\\x$&lt;b&gt;" in (out / "report.html").read_text(encoding="utf-8")
    assert all(path.name.replace("-", "").isalnum() for path in (out / "models").iterdir())


def test_quantising_cuts_the_bytes_sent(run):
    study, options = make_study(**SITE, training={"rounds": 2}), {"noises": ["local"]}
    vary = {"training.quantise": [None, 8], "training.rounds": [2, 6]}
    runs = run(study, make_reports(400), registries=2, epsilons=[50], vary=vary, **options).runs
    short, long, quantised_short, quantised_long = runs["bytes_sent"]
    assert (long - short) / (quantised_long - quantised_short) > 3.5


def test_the_attack_finds_training_patients_only_when_there_is_no_noise(run, tmp_path):
    reports = make_reports(600).unique("patient_id", keep="first", maintain_order=True)
    reports = reports.with_columns(pl.col("site").shuffle(0))  # they can only be learnt by heart
    study = make_study(**SITE, model={}, training={"rounds": 30, "held_back": 0.5})
    options = {"epsilons": [0.5, math.inf], "registries": 1, "membership": True}
    runs = run(study, reports, out=tmp_path / "out", **options).runs
    private, plain = runs["membership_auc"]
    assert abs(private - 0.5) < 0.07
    assert plain > 0.8
    assert (tmp_path / "out" / "figures" / "membership.svg").stat().st_size > 10_000
    allowed = pl.read_csv(tmp_path / "out" / "tables" / "membership.csv")["allowed_auc"]
    assert allowed.to_list() == pytest.approx([1 / (1 + math.exp(-0.5)), 1], abs=1e-3)


def test_the_attacks_figures_agree_with_scikit_learn_and_with_their_own_spread():
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(0)
    samples = [
        (rng.normal(size=300).round(1), rng.normal(1, size=100).round(1)) for _ in range(500)
    ]
    found = pl.DataFrame([separate(*sample) for sample in samples])
    truth = roc_auc_score([1] * 300 + [0] * 100, -np.concatenate(samples[0]))
    assert found["membership_auc"][0] == pytest.approx(truth)
    assert found["membership_auc"].std() == pytest.approx(found["membership_auc_error"].mean(), 0.1)
    assert found["membership_tpr"].mean() == pytest.approx(0.26, abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "label:1"}, "like labels:0.5"),
        ({"split": "sizes:nan"}, "is no split"),
        ({"split": "labels:1:sight"}, "Did you mean 'site'"),
        ({"split": "column"}, "--registry-column"),
        ({"registry_column": "registry", "registries": [2, 3]}, "--split even"),
        ({"share": 0}, "share"),
        ({"drop_outs": 6}, "6 of 6"),
        ({"drop_outs": 3}, "fewer than training.rounds"),
        ({"drop_outs": 1, "mechanism": "banded"}, "every registry"),
        ({"drop_outs": 2, "vary": {"federation.min_registries": [5]}}, "fewer than 5"),
        ({"faulty": "evil"}, "'labels' or 'reversed'"),
        ({"leave_one_out": True, "registries": 1}, "only one"),
        ({"membership": True, "vary": {"training.held_back": [0]}}, "held_back above 0"),
        ({"gpus": 1}, "--ray"),
        ({"epsilon": [1]}, "Did you mean 'epsilons'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(run, tmp_path, options, message):
    with pytest.raises(EpsiloError, match=message):
        run(make_study(**SITE), make_reports(30), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()

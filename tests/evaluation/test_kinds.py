"""What each kind of study learns, and whether its figures and intervals are true."""

import math
from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize
from scipy.stats import CensoredData, ecdf
from sklearn.metrics import f1_score, roc_auc_score

from epsilo.evaluation.cases import Cases
from epsilo.evaluation.concordance import concord, estimate_binned
from epsilo.evaluation.measurement import evaluate
from epsilo.evaluation.prediction import Predictor
from epsilo.models.blueprint import Noised
from epsilo.models.exhibits import list_hazard_ratios
from epsilo.models.inheritance import inherit
from epsilo.models.tabulation import estimate_table
from epsilo.models.weights import read_weights
from epsilo.privacy.calibration import plan_study
from epsilo.simulation.synthetic.cohorts import HAZARD_RATIOS
from epsilo.study.errors import EpsiloError

from builders import everyone, hold, load_example, make_cohort, make_records, simulate_study

EXACT = {"epsilon": math.inf}


def measure(model, records):
    patients = hold(model.study, records).patients
    return next(iter(evaluate(model, Cases(patients, pl.DataFrame())).tasks.values()))


@cache
def fit_survival(l1=0.0):
    training = {"clip": 100, "rounds": 150, "held_back": 0.25}
    study = load_example("survival", privacy=EXACT, training=training, model={"l1": l1})
    return simulate_study(study, make_records(study, 3000))


def list_ratios(model):
    rows = list_hazard_ratios(model.study, model.coder, "death").rows()
    return {{"yes": "treated"}.get(level, level or name): ratio for name, level, ratio, _ in rows}


def test_concordance_equals_the_count_over_all_pairs_with_ties_of_both_kinds():
    rng = np.random.default_rng(0)
    risks, times, events = (
        rng.integers(20, size=300),
        rng.integers(9, size=300),
        rng.random(300) < 0.4,
    )
    later = (times[None] > times[:, None]) | ((times[None] == times[:, None]) & ~events[None])
    pairs, credits = later & events[:, None], (np.sign(risks[:, None] - risks[None]) + 1) / 2
    value, influences = concord(risks, times, events)
    assert value == pytest.approx(credits[pairs].mean())
    each = (credits - value) * pairs
    np.testing.assert_allclose(influences, (each.sum(0) + each.sum(1)) / pairs.sum(), atol=1e-12)
    assert concord(risks, times, events & False) is None


def test_an_interval_from_a_noised_histogram_holds_the_truth_as_often_as_it_claims():
    rng, risks = np.random.default_rng(0), np.linspace(0.1, 0.6, 8)
    shares = np.stack([1 - risks, risks], axis=1)[None] / 8
    truth, held = estimate_binned(Noised(1e9 * shares, 0)).value, []
    for _ in range(200):
        found = estimate_binned(
            Noised(rng.poisson(400 * shares) + rng.normal(0, 4, shares.shape), 4)
        )
        held.append(found.low <= truth <= found.high)
    assert 0.91 <= np.mean(held) <= 0.99


def test_hazard_ratios_without_noise_are_coxs_and_near_those_that_made_the_patients():
    study = load_example(
        "survival", privacy=EXACT, training={"clip": 100, "rounds": 150, "held_back": 0}
    )
    records = make_records(study, 3000).drop_nulls("mass").sort(-pl.col("days").cast(int))
    stages = (pl.col("stage").eq(stage).alias(stage) for stage in ("II", "III", "IV"))
    inputs = (
        records.select("age", *stages, pl.col("treated") == "yes", "mass").cast(float).to_numpy()
    )
    died, spreads = (records["died"] == "1").to_numpy(), inputs.std(axis=0)

    def partial_likelihood(logs):
        risks = inputs / spreads @ logs
        return (np.logaddexp.accumulate(risks) - risks)[died].mean()

    coxs = np.exp(minimize(partial_likelihood, np.zeros(6)).x / spreads)
    ratios = list_ratios(simulate_study(study, records))
    np.testing.assert_allclose([ratios[name] for name in HAZARD_RATIOS], coxs, rtol=0.02)
    np.testing.assert_allclose(coxs, list(HAZARD_RATIOS.values()), rtol=0.2)


def test_an_l1_penalty_drops_the_useless_input_and_keeps_the_others():
    ratios = list_ratios(fit_survival(l1=0.01))
    assert ratios["mass"] == 1 != list_ratios(fit_survival())["mass"]
    assert ratios["age"] > 1.01
    assert ratios["IV"] > 3


def test_the_private_c_index_and_the_curves_agree_with_new_patients():
    model = fit_survival()
    records = make_records(model.study, 3000, seed=1)
    private = model.assessment.measures["death"]
    assert private.c_index.low < measure(model, records).c_index.value < private.c_index.high
    assert 650 < private.patients < 850
    predicted = Predictor(model).predict(records)["death_at_365"].mean()
    assert predicted == pytest.approx((records["days"].cast(int) > 365).mean(), abs=0.02)


def test_a_survival_model_is_the_start_of_the_next(tmp_path):
    (parent := fit_survival()).save(tmp_path / "parent")
    study = load_example("survival", model={"start": str(tmp_path / "parent")})
    assert [own.statistic for own in plan_study(study).releases] == [
        "patients",
        "gradients",
        "quality",
    ]
    np.testing.assert_allclose(inherit(study).design.weights, read_weights(parent.coder))
    other = load_example(
        "survival", model={"start": study.model.start}, data={"numeric": {"age": [0, 99]}}
    )
    with pytest.raises(EpsiloError, match="has other inputs"):
        inherit(other)


def test_a_report_and_a_table_together_rank_better_than_either():
    def fit(**data):
        study = load_example(
            "survival",
            data={"numeric": {}, "categorical": {}} | data,
            model={"words": 500},
            privacy={"epsilon": 8},
        )
        model = simulate_study(study, make_records(study, 3000))
        return measure(model, make_records(study, 3000, seed=1)).c_index.value

    table = {"numeric": {"age": [18, 100]}, "categorical": {"treated": "yes-no"}}
    assert fit(text="text", **table) > 0.02 + max(fit(text="text"), fit(**table))


def test_no_code_comes_without_its_parent_and_f1_is_scikit_learns():
    study = load_example(
        "hierarchy", model={"words": 400}, privacy={"epsilon": 8}, training={"held_back": 0.3}
    )
    model, task = simulate_study(study, make_records(study, 3000)), study.tasks["codes"]
    records = make_records(study, 200, seed=1).drop_nulls("codes").filter(pl.col("codes") != "")
    given = [set(own.split(";")) for own in Predictor(model).predict(records)["codes"]]
    assert any(own & task.parents.keys() for own in given)
    assert all(task.parents.get(code, code) in own for own in given for code in own)
    true = [{*(own := typed.split(";")), *map(task.parents.get, own)} for typed in records["codes"]]
    marks = [
        np.array([[code in own for code in task.codes] for own in side]) for side in (true, given)
    ]
    found, private = measure(model, records), model.assessment.measures["codes"].micro_f1
    assert found.micro_f1.value == pytest.approx(f1_score(*marks, average="micro"), abs=1e-5)
    macro = f1_score(*marks, average="macro", labels=np.flatnonzero(marks[0].any(axis=0)))
    assert found.macro_f1.value == pytest.approx(macro, abs=1e-5)
    assert private.low - 0.03 < found.micro_f1.value < private.high + 0.03
    assert private.low > 0.5


def test_a_hierarchy_of_4577_codes_trains_with_every_code_kept():
    codes = list(map(str, range(4577)))
    task = {
        "kind": "labels",
        "codes": codes,
        "parents": {c: codes[i // 3] for i, c in enumerate(codes[1:])},
    }
    study = load_example(
        "hierarchy",
        tasks={"codes": task},
        privacy=EXACT,
        model={"words": 50},
        training={"rounds": 2, "held_back": 0},
    )
    typed = pl.Series([codes[1526 + i % 3051] for i in range(3051)])
    records = make_records(study, 3000).select("text").sample(3051, with_replacement=True, seed=0)
    model = simulate_study(study, records.with_columns(patient_id=typed, codes=typed))
    assert len(model.blueprint.codes[0]) == 4577


def test_a_network_learns_the_order_of_events_which_a_bag_cannot():
    def fit(**model):
        study = load_example(
            "sequences", model=model, privacy=EXACT, training={"rounds": 40, "sampling_rate": 0.1}
        )
        model, records = (
            simulate_study(study, make_records(study, 600)),
            make_records(study, 300, seed=1),
        )
        truths = hold(study, records).patients.targets["disease"]
        early = records.filter(pl.col("date").fill_null("") < "2020")
        chances = Predictor(model).predict(early).sort("patient_id").select(r"^.*_chance_.*$")
        areas = [roc_auc_score(truths.list.contains(i), own) for i, own in enumerate(chances)]
        assert measure(model, records).auroc.value == pytest.approx(np.mean(areas), abs=1e-3)
        return areas[1]

    assert fit(kind="lstm") > fit(kind="linear") + 0.03


def test_label_attention_finds_codes_by_their_descriptions():
    def fit(**model):
        study = load_example(
            "label-attention",
            model=model | {"max_tokens": 150},
            privacy=EXACT,
            training={"rounds": 15, "sampling_rate": 0.1},
        )
        model = simulate_study(study, make_records(study, 200))
        return measure(model, make_records(study, 200, seed=1)).macro_f1.value

    assert fit() > fit(label_attention=False) + 0.05


def test_whole_cases_are_coded_better_than_single_reports_and_never_from_later_ones(tmp_path):
    first = load_example("reports", model={"words": 300}, privacy=EXACT)
    train, test = make_records(first, 200), make_records(first, 60, seed=1)
    (single := simulate_study(first, train)).save(tmp_path / "first")
    model = {"words": 300, "start": str(tmp_path / "first")}
    whole = simulate_study(
        load_example("cases", model=model, privacy=EXACT, training={"rounds": 2}), train
    )
    assert measure(whole, test).accuracy.value > measure(single, test).accuracy.value + 0.2
    early = pl.col("date") < "2022-03"
    coded = Predictor(whole).predict(test).filter(test.select(early).to_series())
    assert coded.equals(Predictor(whole).predict(test.filter(early)))


@pytest.mark.parametrize("task", ["incidence", "survival"])
def test_the_intervals_of_counts_hold_the_exact_values_as_often_as_they_claim(task):
    study, rng = load_example("counts"), np.random.default_rng(0)
    holdings = hold(study, make_records(study, 3000))
    total = holdings.count("tables")(everyone(holdings), bound=2)
    counts = dict(zip(study.tasks, np.split(total, study.tallies[:1]), strict=True))[task]
    exact, held = estimate_table(study.tasks[task], counts, 0).values, []
    for _ in range(400):
        found = estimate_table(study.tasks[task], counts + rng.normal(0, 6, len(counts)), 6)
        shown = (exact > 0) & np.isfinite(found.values)
        held += ((found.low <= exact) & (exact <= found.high))[shown].tolist()
    assert 0.935 < np.mean(held) < 0.965


def test_counts_without_noise_are_the_exact_table_and_the_life_table():
    study = load_example("counts", privacy=EXACT)
    records = make_records(study, 3000)
    tables = simulate_study(study, pl.concat([records, records[:50]])).coder
    counted = tables.tabulate("incidence").filter(pl.col("patients") > 0)
    expected = records.drop_nulls("site").group_by("site", "year", "sex").len()
    assert sorted(counted.drop("low", "high").rows()) == sorted(expected.rows())
    first = tables.tabulate("survival").filter(stage="IV", time=365)["survival"].item()
    assert first == pytest.approx(
        (records.filter(stage="IV")["days"].cast(int) > 365).mean(), abs=2e-3
    )


def test_times_in_whole_years_give_kaplan_and_meiers_own_curve():
    study = load_example("counts", privacy=EXACT)
    records = make_records(study, 3000).with_columns(
        days=(pl.col("days").cast(int) // 365 + 1) * 365
    )
    own = records.filter(stage="III")
    exact = ecdf(
        CensoredData.right_censored(own["days"].to_numpy(), (own["died"] == "0").to_numpy())
    )
    curve = (
        simulate_study(study, records.cast(pl.String))
        .coder.tabulate("survival")
        .filter(stage="III")
    )
    np.testing.assert_allclose(curve["survival"], exact.sf.evaluate(curve["time"]), atol=1e-3)


@pytest.mark.parametrize(("name", "statistic"), [("counts", "tables"), ("survival", "means")])
def test_rows_for_another_study_change_nothing(name, statistic):
    sides = (hold(load_example(name), make_cohort(100, 0, events)) for events in (False, True))
    plain, with_events = (side.count(statistic)(everyone(side), bound=9) for side in sides)
    np.testing.assert_allclose(with_events, plain)


def test_follow_up_that_is_capped_at_the_grids_end_counts_in_full():
    study, days = load_example("counts"), ["1700"] * 30 + ["1825"] * 70 + ["2.190"]
    table = pl.DataFrame({"days": days, "died": ["1"] * 30 + ["0"] * 71, "stage": "I"})
    holdings = hold(study, table.with_row_index("patient_id").cast(pl.String))
    exits = holdings.count("tables")(everyone(holdings), bound=2)[study.tallies[0] :]
    assert exits.sum() == pytest.approx(100)  # the last may be 2190 or 2.19
    assert estimate_table(study.tasks["survival"], exits, 0).values[0, -1] == pytest.approx(0.7)


def test_a_row_whose_date_cannot_be_read_gives_no_input():
    rows = {"date": ["", "03/08/2024"], "text": ["baseline", "died in hospice"], "age": "60"}
    table = pl.DataFrame({"patient_id": "a", "code": ["", "D1"], "days": "9", "died": "1"} | rows)
    assert hold(load_example("combined"), table).patients.texts.to_list() == ["baseline"]

"""Histograms with known truths, noised as the gate would."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from epsilo.evaluation.assessment import assess, decide
from epsilo.evaluation.choices import Choices
from epsilo.evaluation.histograms import Layout
from epsilo.evaluation.intervals import Proportion
from epsilo.models.blueprint import Blueprint, Noised, choose_weighing
from epsilo.privacy.calibration import PATIENTS
from epsilo.privacy.clipping import MARGIN
from epsilo.privacy.counts import count_patients
from epsilo.records.patients import INAPPLICABLE, Grouping

from builders import make_study

SHARES = {"a": 0.5, "b": 0.3, "c": 0.2}
BLUEPRINT = Blueprint(codes=(SHARES,))


def one_task(**abstention):
    return make_study(tasks={"t": {"codes": [*SHARES]}}, abstention=abstention, attachments={})


def draw(rng, patients, truth):
    """`truth` gives the real chance of being right from the coder's log odds."""
    odds, labels = rng.normal(4, 3, patients), rng.choice(3, patients, p=[*SHARES.values()])
    codes = np.where(rng.random(patients) < truth(odds), labels, (labels + 1) % 3)
    return Choices(codes[:, None], expit(odds)[:, None], None, None), labels[:, None]


def release(study, rng, patients, truth, deviation):
    layout = Layout(study, BLUEPRINT)
    counts = layout.count(*draw(rng, patients, truth), np.arange(patients)).sum(axis=0)
    noised = counts @ layout.encoding + rng.normal(0, deviation, layout.size)
    return assess(study, BLUEPRINT, Noised(noised, deviation))


def overconfident(odds):
    return 0.995 * expit(0.7 * odds)


@pytest.mark.parametrize(("patients", "deviation"), [(600, 1.5), (5000, 10)])
def test_intervals_hold_and_the_target_is_met_as_often_as_they_claim(patients, deviation):
    study, rng = one_task(accuracy=0.9, confidence=0.9), np.random.default_rng(0)
    choices, labels = draw(rng, 100_000, overconfident)
    right, codes = (choices.codes == labels)[:, 0], np.arange(3)
    f1 = (
        2
        * (right @ (labels == codes).astype(int))
        / ((labels == codes) * 1 + (choices.codes == codes)).sum(0)
    )
    held, coverages = [], []
    for _ in range(100):
        assessment = release(study, rng, patients, overconfident, deviation)
        figures, auto = assessment.tasks["t"].figures, decide(assessment, choices.chances)[1][:, 0]
        pairs = [(figures.accuracy, right.mean()), (figures.macro_f1, f1.mean())]
        retained = right[auto].mean() if auto.any() else 1
        pairs += [(figures.coverage, auto.mean()), (figures.retained_accuracy, retained)]
        held.append([not e or e.low <= truth <= e.high for e, truth in pairs] + [retained >= 0.9])
        coverages.append(auto.mean())
    assert (np.sum(held, axis=0) >= 90).all()
    assert np.mean(coverages) > 0.8  # of the 0.92 that is possible


def test_a_model_that_is_everywhere_just_short_of_the_target_seldom_passes():
    study, rng = one_task(accuracy=0.95, confidence=0.8), np.random.default_rng(0)
    runs = [release(study, rng, 3000, lambda odds: 0.9499, 2).tasks["t"] for _ in range(150)]
    passed = sum(own.threshold is not None for own in runs)
    assert binomtest(passed, 150, 0.2, alternative="greater").pvalue > 0.05
    assert passed > 10  # or the test would be needlessly strict


def test_confidences_become_calibrated():
    assessment = release(one_task(), np.random.default_rng(0), 20_000, overconfident, 2)
    odds = np.linspace(-1, 9, 11)
    confidences = decide(assessment, expit(odds)[:, None])[0][:, 0]
    np.testing.assert_allclose(confidences, overconfident(odds), atol=0.04)
    assert np.abs(expit(odds) - overconfident(odds)).max() > 0.07


@pytest.mark.parametrize(
    ("patients", "truth", "reason"),
    [(0, 1, "even with no mistake"), (100, 1, "even with no mistake"), (5000, 0.9, "% are right")],
)
def test_without_evidence_it_abstains_and_says_why(patients, truth, reason):
    own = release(one_task(), np.random.default_rng(0), patients, lambda odds: truth, 1).tasks["t"]
    assert own.threshold is None
    assert reason in own.reason
    assert (own.figures.accuracy is None) == (patients == 0)


def test_98_percent_needs_149_cases_with_no_error():
    assert Proportion(148, 0).least(0.95) < 0.98 <= Proportion(149, 0).least(0.95)
    found, exact = Proportion(90, 10, 1e-9, 1e-9).estimate(), binomtest(90, 100).proportion_ci()
    assert (found.low, found.high) == pytest.approx(exact, abs=1e-4)


def test_no_patients_vector_is_long_enough_to_be_clipped():
    study, rng = make_study(), np.random.default_rng(0)
    blueprint = Blueprint(
        codes=tuple(dict.fromkeys(task.code_list.codes[:3], 1) for task in study.tasks.values())
    )
    codes, labels = rng.integers(-3, 4, (2, 4000, 4))
    layout, owners = Layout(study, blueprint), np.sort(rng.integers(3000, size=4000))
    choices = Choices(codes, expit(rng.normal(3, 9, (4000, 5))), None, None)
    vectors = layout.count(choices, labels, owners) @ layout.encoding
    assert 0.99 < np.sqrt(vectors.power(2).sum(axis=1).max()) < 1 - MARGIN


@pytest.mark.parametrize(("prevalence", "missed"), [(0.05, 0), (0.05, 0.3), (0.9, 0.02)])
def test_the_commoner_kind_carries_no_threshold_over_its_target(prevalence, missed):
    tasks = {"reportable": {"codes": "yes-no", "screen": "yes"}, "t": {"codes": [*SHARES]}}
    study = make_study(tasks=tasks, abstention={"accuracy": 0.9}, attachments={})
    blueprint, rng = Blueprint(codes=({"no": 9, "yes": 1}, SHARES)), np.random.default_rng(0)
    cancer = rng.random(20_000) < prevalence
    found = cancer & (rng.random(20_000) >= missed)
    labels = np.column_stack([cancer, np.where(cancer, 0, INAPPLICABLE)])
    codes = np.column_stack([found, np.where(found, rng.integers(2, size=20_000), INAPPLICABLE)])
    choices = Choices(codes, 0.99 * np.column_stack([found | True, found, found]), None, None)
    layout = Layout(study, blueprint)
    total = layout.count(choices, labels, np.arange(20_000)).sum(axis=0) @ layout.encoding
    screen, _, together = assess(study, blueprint, Noised(total, 0)).tasks.values()
    assert screen.figures.accuracy.low > 0.97
    assert (screen.threshold is None) == ("positive records" in screen.reason) == (missed > 0)
    assert together.figures.accuracy.high < 0.6


@pytest.mark.parametrize(("patients", "most"), [(300, 1), (50_000, 1), (300, 6), (50_000, 6)])
def test_records_weigh_alike_where_patients_have_several_and_are_many(patients, most):
    sizes = np.random.default_rng(0).integers(1, most + 1, patients)
    grouping = Grouping(pl.Series(range(patients)), np.r_[0, sizes.cumsum()])
    total = count_patients(grouping)(np.arange(patients), bound=PATIENTS.bound)
    assert total[0] == pytest.approx(patients)  # nobody is clipped
    weighing = choose_weighing(Noised(total, 20), held_back=0.5)
    assert weighing.cap >= 6 if (patients, most) == (50_000, 6) else weighing.cap == 1
    mean = np.minimum(sizes / weighing.cap, 1).mean()
    assert weighing.mean == pytest.approx(mean, rel=0.15)

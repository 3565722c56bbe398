from functools import partial

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import f1_score

from epsilo.client.adaptation import adapt
from epsilo.evaluation.gates import judge
from epsilo.evaluation.measurement import evaluate, recalibrate
from epsilo.evaluation.prediction import Predictor
from epsilo.evaluation.verdicts import Gates
from epsilo.models.saved import load_model
from epsilo.study.errors import EpsiloError


def test_the_figures_are_those_of_the_predictions(model, blind, save):
    found, coded = evaluate(model, save(blind)), Predictor(model).predict(blind["text"])
    known = blind["histology"].is_not_null()
    labels, coded, own = blind.filter(known), coded.filter(known), found.tasks["histology"]
    right, auto = labels["histology"] == coded["histology"], coded["histology_status"] == "auto"
    hits, false = (right & auto).sum(), (~right & auto).sum()
    f1 = f1_score(
        labels["histology"],
        coded["histology"],
        labels=labels["histology"].unique(),
        average="macro",
    )
    expected = {
        "accuracy": right.mean(),
        "macro_f1": f1,
        "coverage": auto.mean(),
        "retained_accuracy": hits / auto.sum(),
        "recall": hits / len(right),
        "jaccard": hits / (len(right) + false),
    }
    assert {name: getattr(own, name).value for name in expected} == pytest.approx(
        expected, abs=1e-5
    )
    assert own.calibration_error.value < 0.04
    women = found.groups["sex"]["female"]["histology"]
    assert women.accuracy.value == pytest.approx(
        right.filter(labels["sex"] == "F").mean(), abs=1e-5
    )
    assert list(found.groups) == ["registry", "sex", "age"]
    commonest = found.confusions["histology"][0]
    pairs = (labels["histology"] == commonest.label) & (coded["histology"] == commonest.predicted)
    assert pairs.sum() == commonest.records > 1
    first, *_, last = found.curves["histology"]
    assert first.accuracy > last.accuracy == pytest.approx(right.mean(), abs=1e-4)


def test_copies_of_a_record_do_not_narrow_an_interval(model, blind, save):
    once = blind.unique("patient_id", maintain_order=True)[:400].drop("record")
    one, many = (
        evaluate(model, save(pl.concat([once] * n))).tasks["site"].accuracy for n in (1, 9)
    )
    assert (many.low, many.high) == pytest.approx((one.low, one.high), abs=1e-3)


def test_groups_are_the_same_however_they_are_typed(model, blind, save):
    clean = blind[:300]
    odd = pl.Series(np.arange(300) % 2 == 1)
    typed = clean.with_columns(
        sex=pl.when(odd).then(pl.col("sex").replace({"F": " Female", "M": "1"})).otherwise("sex"),
        age=pl.when(odd).then(pl.col("age") + ".0").otherwise("age"),
    )
    assert evaluate(model, save(typed)).groups == evaluate(model, save(clean)).groups


def test_a_file_with_no_labels_or_too_many_groups_is_refused(model, blind, save):
    with pytest.raises(EpsiloError, match="No record has"):
        evaluate(
            model, save(blind[:9].with_columns(pl.lit("").alias(t) for t in model.study.tasks))
        )
    with pytest.raises(EpsiloError, match="the most is 250"):
        evaluate(model, save(blind[:300]), by=["record"])


def test_recalibrating_meets_a_new_target_and_keeps_the_model_at_home(model, blind, save):
    own = recalibrate(model, save(blind[:2000]), accuracy=0.95)
    found = evaluate(own, save(blind[2010:])).tasks["site"]
    assert found.retained_accuracy.value >= 0.95
    assert found.coverage.value > 0.5
    assert own.provenance.kind == "recalibrated"
    assert own.sha256 != model.sha256


def test_an_adapted_model_is_never_judged_on_its_own_patients(model, blind, save, tmp_path, caplog):
    first = blind["patient_id"] <= blind["patient_id"][300]
    own, others = blind.filter(first), blind.filter(~first).head(600)
    adapt(model, save(own, "own")).save(tmp_path / "adapted")
    adapted = load_model(tmp_path / "adapted")
    for use in evaluate, recalibrate, partial(judge, Gates()):
        with pytest.raises(EpsiloError, match="adapted to all of these"):
            use(adapted, tmp_path / "own.parquet")
    later = own.head(1).with_columns(text=pl.lit("a later report"), record=pl.lit("later"))
    mixed = save(pl.concat([own, later, others], how="diagonal"), "mixed")
    assert evaluate(adapted, mixed) == evaluate(adapted, save(others))
    assert f"adapted to them: {own['patient_id'].n_unique()}." in caplog.text
    namesakes = own.with_columns(text=pl.col("text") + " again")
    assert evaluate(adapted, save(namesakes)).tasks["site"].patients > 100

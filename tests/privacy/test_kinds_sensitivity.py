"""Rule 6 for each kind of study beyond the coding of single reports."""

import numpy as np
import polars as pl
import pytest
import torch

from epsilo.models.blueprint import Blueprint
from epsilo.models.composite import Composite, DeepComposite
from epsilo.models.weights import trainable
from epsilo.privacy.calibration import plan_study
from epsilo.privacy.clipping import MARGIN
from epsilo.privacy.plan import COUNTS

from builders import (
    CPU,
    DEVICES,
    TINY_CNN,
    WEIGHTS,
    design_exactly,
    everyone,
    gradients_at,
    hold,
    load_example,
    make_records,
    simulate_study,
)

SMALL = {"width": 6, "words": 100}
WORLDS = {
    "table": ("table", {}),
    "survival": ("survival", {}),
    "combined": ("combined", {"words": 100}),
    "combined cnn": ("combined", SMALL | {"kind": "cnn"}),
    "lstm": ("sequences", SMALL),
    "cnn": ("sequences", SMALL | {"kind": "cnn"}),
    "hierarchy": ("hierarchy", {"words": 100}),
    "attention": ("label-attention", SMALL | {"language_loss": 0.5}),
    "cases": ("cases", {"words": 100}),
    "deep cases": ("cases", TINY_CNN | {"words": 100}),
}
USUAL = {"recurred": "yes", "days": "400", "died": "1", "site": "C50", "histology": "8500"}
USUAL |= {"codes": "C50.4;8500", "year": "2020", "sex": "F", "stage": "IV", "date": "2019-01-01"}
USUAL |= {"text": "Invasive ductal carcinoma of the left breast", "age": "60", "code": "D01"}
EXTREMES = {
    "the longest survivor": [USUAL | {"days": "1e300", "died": "0", "age": "1e300"}],
    "dead at once": [USUAL | {"days": "0", "mass": "-1e30", "text": "carcinoma " * 5000}],
    "100 records": [
        USUAL | {"code": f"D{i % 50:02}", "stage": "I" * (1 + i % 3)} for i in range(100)
    ],
    "records that cancel": [USUAL, USUAL | {"recurred": "no", "died": "0", "codes": "none"}],
    "nothing readable": [dict.fromkeys(USUAL, "\N{SNOWMAN}nan")],
    "every code": [
        USUAL | {"codes": ";".join(load_example("hierarchy").tasks["codes"].codes), "text": "?"},
        *(USUAL | {"code": own, "date": "2021-01-01"} for own in ("diabetes", "kidney disease")),
    ],
}


def with_extremes(study, device=CPU):
    """Return the holdings, and which patients are the extreme ones."""
    extremes = [
        pl.DataFrame(rows).with_columns(patient_id=pl.lit(f"P0-000000{number}x"))
        for number, rows in enumerate(EXTREMES.values())
    ]
    side = hold(study, pl.concat([make_records(study, 10), *extremes], how="diagonal"), device)
    return side, side.grouping.identifiers.str.contains("x").to_numpy()


@pytest.fixture(scope="module", params=[(m, d) for m in WORLDS for d in DEVICES], ids="-".join)
def world(request):
    (name, model), device = WORLDS[request.param[0]], torch.device(request.param[1])
    study = load_example(name, model=model)
    holdings = hold(study, make_records(study, 10), device)
    return study, holdings, design_exactly(holdings)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_extreme_patients_add_their_own_bounded_vector_and_change_no_other(world, weights):
    study, holdings, blueprint = world
    side, added = with_extremes(study, holdings.device)
    sources = []
    for own in holdings, side:
        gradients = gradients_at(own, blueprint, WEIGHTS[weights])
        sources.append([gradients, own.appraise("quality", blueprint)])
    for (without, with_them), bound in zip(zip(*sources, strict=True), (0.1, 0.3), strict=True):
        before = without(everyone(holdings), bound=bound)
        alone = [with_them(np.array([patient]), bound=bound) for patient in np.flatnonzero(added)]
        assert weights != "ordinary" or (before.any() and sum(alone).any())
        assert all(np.linalg.norm(own) <= bound for own in alone)
        after = with_them(everyone(side), bound=bound)
        np.testing.assert_allclose(after, before + sum(alone), atol=1e-9 * bound, rtol=0)


@pytest.mark.parametrize("name", ["table", "combined", "sequences", "hierarchy", "counts"])
def test_one_extreme_patient_moves_each_count_of_a_kind_by_at_most_its_bound(name):
    study = load_example(name, training={"sampling_rate": 1})
    holdings, (side, added) = hold(study, make_records(study, 10)), with_extremes(study)
    counts = [own for own in plan_study(study).releases if own.statistic in COUNTS]
    for release in counts:
        without = holdings.count(release.statistic)(everyone(holdings), bound=release.bound)
        assert without.any()
        for patient in np.flatnonzero(added):
            sample = np.flatnonzero(~added | (everyone(side) == patient))
            moved = side.count(release.statistic)(sample, bound=release.bound) - without
            assert np.linalg.norm(moved) <= release.bound


@pytest.mark.parametrize("weights", ["ordinary", "near-tied", "cancelling"])
@torch.no_grad()
def test_a_records_outputs_are_the_same_to_the_last_bit_without_the_others(world, weights):
    study, holdings, blueprint = world
    records = make_records(study, 40)
    kept = records["patient_id"].unique().sort()[1::3].implode()
    whole, part = (
        hold(study, records, holdings.device),
        hold(study, records.filter(pl.col("patient_id").is_in(kept)), holdings.device),
    )
    outputs = []
    for side in whole, part:
        model, rows = gradients_at(side, blueprint, WEIGHTS[weights]).model, side.grouping.owners
        every = np.arange(len(rows))
        if isinstance(model, Composite):
            found = model(side.corpus, every)
        else:
            found = torch.cat([own.logits for own in model.score(side.corpus, every)], dim=1)
        outputs.append(found.cpu().numpy()[side.grouping.identifiers.is_in(kept).to_numpy()[rows]])
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize("bound", [0.01, 1e3])
@pytest.mark.parametrize("name", ["table", "survival", "combined", "hierarchy"])
def test_a_linear_composites_sum_equals_autograd_one_patient_at_a_time(name, bound):
    study = load_example(name, model={"words": 100})
    holdings = hold(study, make_records(study, 25))
    source = gradients_at(holdings, design_exactly(holdings), WEIGHTS["ordinary"])
    model, expected = source.model, 0
    rows = model.features.encode(holdings.corpus, everyone(holdings))
    for record in everyone(holdings):
        features = torch.from_numpy(model.features.form(rows, record))
        outputs = torch.from_numpy(model.start) + torch.from_numpy(model.bias_scales) * model.biases
        outputs = outputs.index_add(
            0, torch.from_numpy(model.scored), features @ model.weights.double()
        )
        loss = model.teach(holdings.patients)(outputs[None], np.array([record]))
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, trainable(model))])
        expected += gradient.numpy() * min(
            1, bound * (1 - MARGIN) / (gradient.norm().item() + 1e-30)
        )
    found = source(everyone(holdings), bound=bound)
    assert np.linalg.norm(found - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["lstm", "cnn"])
def test_sequences_of_length_1_7_and_300_have_the_same_gradients_together_as_alone(kind):
    study = load_example(
        "sequences", model={"kind": kind}, data={"events": {"before": "2020-01-01", "latest": 300}}
    )
    tables = [
        pl.DataFrame({"code": [f"D{i % 9}" for i in range(length)]})
        .with_columns(
            patient_id=pl.lit(str(length)),
            date=pl.date(2000, 1, 1) + pl.duration(days=pl.int_range(length)),
        )
        .cast(pl.String)
        for length in (1, 7, 300)
    ]
    together = hold(study, pl.concat(tables))
    assert sorted(np.diff(together.corpus.events.starts)) == [1, 7, 300]
    blueprint = design_exactly(together)
    *alone, whole = (
        gradients_at(side, blueprint, WEIGHTS["ordinary"])(everyone(side), bound=1e3)
        for side in (*(hold(study, own) for own in tables), together)
    )
    assert all(own.any() for own in alone)
    np.testing.assert_allclose(whole, sum(alone), atol=1e-12)


@pytest.mark.parametrize("epsilon", [1, 10])
@pytest.mark.parametrize("died", [pl.col("died"), pl.lit("0")], ids=["tied", "all censored"])
def test_survival_with_tied_times_or_no_event_stays_finite_and_shows_no_time(epsilon, died):
    study = load_example("survival", privacy={"epsilon": epsilon})
    model = simulate_study(
        study, make_records(study, 200).with_columns(days=pl.lit("1234.567"), died=died)
    )
    assert all(own.isfinite().all() for own in model.coder.parameters())
    assert model.coder.weights.any()
    assert b"1234.5" not in model.packed.record


def test_a_note_with_no_label_teaches_only_through_the_language_loss():
    for weight in 0, 0.5:
        study = load_example("label-attention", model=SMALL | {"language_loss": weight})
        blueprint = design_exactly(hold(study, records := make_records(study, 10)))
        side = hold(study, records.with_columns(codes=None))
        source = gradients_at(side, blueprint, WEIGHTS["ordinary"])
        assert isinstance(source.model, DeepComposite)
        assert source(everyone(side), bound=1).any() == bool(weight)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("survival", {"means": (0.0,)}),
        ("survival", {"hazards": ((0.1,),)}),
        ("hierarchy", {"codes": ({"C50.4": 1},)}),
        ("table", {"codes": ()}),
    ],
)
def test_a_blueprint_that_does_not_fit_the_study_is_refused(name, spoil):
    study = load_example(name)
    holdings = hold(study, make_records(study, 10))
    blueprint = Blueprint.model_validate_json(design_exactly(holdings)).model_copy(update=spoil)
    with pytest.raises(ValueError, match=r"not those|without its parent|shorter"):
        holdings.gradients(blueprint.model_dump_json())


def test_a_registry_with_no_usable_record_sends_zeros_of_the_same_length(world):
    study, holdings, blueprint = world
    empty = hold(study, make_records(study, 10).clear())
    for statistic in "patients", "labels", "words", "events", "means", "gradients", "quality":
        sums = []
        for side in holdings, empty:
            source = gradients_at(side, blueprint, WEIGHTS["ordinary"])
            if statistic != "gradients":
                source = (
                    side.count(statistic)
                    if statistic in COUNTS
                    else side.appraise(statistic, blueprint)
                )
            sums.append(source(everyone(side), bound=1))
        np.testing.assert_array_equal(sums[1], np.zeros_like(sums[0]))

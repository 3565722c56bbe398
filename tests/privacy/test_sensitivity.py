"""Adding one patient, however extreme, moves each sum by at most its bound."""

from functools import cache

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

from epsilo.client.crew import Crew
from epsilo.evaluation.choices import choose
from epsilo.models.blueprint import Blueprint
from epsilo.models.saved import assemble_coder
from epsilo.models.scores import total_loss
from epsilo.models.weights import read_weights, trainable
from epsilo.privacy.clipping import MARGIN
from epsilo.privacy.gradients import RecordGradients
from epsilo.privacy.randomness import system_key
from epsilo.privacy.vetting import vet
from epsilo.records.patients import Grouping
from epsilo.study import plugins
from epsilo.study.encoders import FAMILIES
from epsilo.study.errors import EpsiloError

from builders import (
    CPU,
    DEVICES,
    MODELS,
    WEIGHTS,
    add_patient,
    everyone,
    exact_blueprint,
    gradients_at,
    hold,
    make_reports,
    make_study,
)

REPORTS = make_reports(12)
TEXT = REPORTS["text"][0]
LABELS = {"site": "C50", "subsite": "C50.4", "histology": "8500", "laterality": "1"}

EXTREMES = {
    "very long": {"texts": [" ".join(REPORTS["text"]) * 5], **LABELS},
    "1,000 records": {"texts": [TEXT[:200]] * 1000, **LABELS},
    "30 records": {"texts": [TEXT] * 30, **LABELS},
    "records that cancel": {"texts": [TEXT] * 2, "laterality": ["1", "2"]},
    "a unique label and word": {"texts": ["zzyzx"], "histology": "9993", "site": "C50"},
    "no words": {"texts": ["?!"], **LABELS},
}
MIXED = {
    f"{kind} mixed": MODELS[kind] | {"precision": "bfloat16"}
    for kind in ("mtcnn", "hisan", "head", "lora", "all")
}


ABSTAINING = {f"{kind} abstaining": MODELS[kind] for kind in ("linear", "mtcnn", "head")}


def mean_of_words(vocabulary):
    return nn.Sequential(nn.EmbeddingBag(vocabulary, 8), nn.Linear(8, 8), nn.ReLU(inplace=True))


PLUGIN = {"kind": "plugin", "name": plugins.register(mean_of_words), "words": 150}
WORLDS = MODELS | MIXED | ABSTAINING | {"plugin": PLUGIN}


@pytest.fixture(scope="module", params=[(m, d) for m in WORLDS for d in DEVICES], ids="-".join)
def world(request):
    kind, device = request.param
    method = "classifier" if kind in ABSTAINING else "thresholds"
    study = make_study(model=WORLDS[kind], abstention={"method": method})
    holdings = hold(study, REPORTS, torch.device(device))
    return study, holdings, exact_blueprint(holdings)


@cache
def sum_everyone(holdings, blueprint, weights, bound):
    return gradients_at(holdings, blueprint, WEIGHTS[weights])(everyone(holdings), bound=bound)


def require_bounded(holdings, blueprint, extreme):
    study = holdings.study
    neighbour = hold(study, add_patient(REPORTS, **EXTREMES[extreme]), holdings.device)
    is_slow = extreme == "1,000 records"
    is_slowest = is_slow and study.model.kind in ("hisan", "transformer")
    for name in list(WEIGHTS)[: 1 if is_slowest else None]:
        for bound in (0.1,) if is_slow else (1e-3, 50):
            without = sum_everyone(holdings, blueprint, name, bound)
            with_them = sum_everyone.__wrapped__(neighbour, blueprint, name, bound)
            assert np.isfinite(with_them).all()
            assert name != "ordinary" or without.any()
            assert np.linalg.norm(with_them - without) <= bound, (extreme, name, bound)


@pytest.mark.parametrize("extreme", EXTREMES)
def test_one_extreme_patient_moves_the_gradients_by_at_most_the_bound(world, extreme):
    require_bounded(*world[1:], extreme)


@pytest.mark.parametrize("kind", ["mtcnn", "hisan", "lora", "all"])
@pytest.mark.usefixtures("either_library")
def test_neither_library_of_products_lets_an_extreme_patient_past_the_bound(kind):
    holdings = hold(make_study(model=MODELS[kind]), REPORTS)
    require_bounded(holdings, exact_blueprint(holdings), "very long")


@pytest.mark.long
@pytest.mark.parametrize("family", [own for own in FAMILIES if own not in ("bert", "big_bird")])
def test_no_other_family_of_encoders_lets_an_extreme_patient_past_the_bound(family):
    holdings = hold(make_study(model=MODELS["all"] | {"encoder": family}), REPORTS)
    for extreme in "very long", "no words":
        require_bounded(holdings, exact_blueprint(holdings), extreme)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["linear", "mtcnn"])
def test_a_patient_who_moves_the_others_between_devices_stays_within_the_bound(kind):
    study = make_study(model=MODELS[kind])
    sides = [hold(study, t) for t in (REPORTS, add_patient(REPORTS, **EXTREMES["30 records"]))]
    blueprint, crews = exact_blueprint(sides[0]), [Crew(side, [CPU]) for side in sides]
    for name, draw in WEIGHTS.items():
        sums = []
        for side, crew in zip(sides, crews, strict=True):
            gradients_at(side, blueprint, draw)
            sums.append(crew.gradients(blueprint, system_key)(everyone(side), bound=0.1))
        assert name != "ordinary" or sums[0].any()
        assert np.linalg.norm(sums[1] - sums[0]) <= 0.1, name


def test_extreme_patients_each_move_an_appraisal_by_at_most_the_bound(world):
    study, holdings, blueprint = world
    reports = REPORTS
    for number, (name, extreme) in enumerate(EXTREMES.items()):
        if name != "1,000 records" or study.model.kind == "linear":
            reports = add_patient(reports, identifier=f"P0-0000007x{number}", **extreme)
    side = hold(study, reports, holdings.device)
    added = side.grouping.identifiers.str.contains("x").to_numpy()
    for draw in WEIGHTS["ordinary"], WEIGHTS["not finite"]:
        gradients_at(side, blueprint, draw)
        for statistic in ["quality", "retained"][: 1 + study.abstaining_classes]:
            source, bound = side.appraise(statistic, blueprint), 0.3
            without = source(np.flatnonzero(~added), bound=bound)
            for patient in np.flatnonzero(added):
                with_them = source(
                    np.flatnonzero(~added | (everyone(side) == patient)), bound=bound
                )
                assert np.linalg.norm(with_them - without) <= bound


@pytest.mark.parametrize("weights", ["ordinary", "near-tied", "cancelling"])
def test_a_records_choices_are_the_same_to_the_last_bit_whoever_else_is_there(world, weights):
    """Any other difference could be made to flip every patient's code at once."""
    study, holdings, blueprint = world
    side = hold(study, make_reports(200 if study.model.kind == "linear" else 15), holdings.device)
    coder, records = gradients_at(side, blueprint, WEIGHTS[weights]).model, len(side.corpus.texts)
    whole = choose(coder, side.corpus, apart=side.grouping)
    for some in np.arange(1, records), np.arange(0, records, 7), np.array([records - 1]):
        part = choose(coder, side.corpus, some, apart=side.grouping)
        np.testing.assert_array_equal(part.chances, whole.chances[some])
        np.testing.assert_array_equal(part.codes, whole.codes[some])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("filters", "codes", "embedding"), [(6, 2, 8), (7, 5, 99), (33, 7, 40)])
@pytest.mark.usefixtures("either_library")
def test_a_patient_who_shifts_the_others_in_their_batch_changes_none_of_them(
    filters, codes, embedding, precision
):
    """Twin filters with huge opposite heads make a gradient out of nothing but rounding."""
    model = MODELS["mtcnn"] | {"filters": filters, "embedding": embedding, "precision": precision}
    study = make_study(tasks={"site": {"codes": "icd-o-3-site"}}, model=model, attachments={})
    reports = make_reports(200)
    sides = [hold(study, t) for t in (reports, add_patient(reports, ["lung"], "0", site="C50"))]
    sites = reports["site"].drop_nulls().value_counts(sort=True)["site"][:codes]
    words = Blueprint.model_validate_json(exact_blueprint(sides[0])).counted
    blueprint = Blueprint(codes=(dict.fromkeys(sites, 1),), counted=words).model_dump_json()
    sums, half = [], filters // 2
    for side in sides:
        source = gradients_at(side, blueprint, WEIGHTS["ordinary"])
        with torch.no_grad():
            taps = source.model.filters.view(-1, filters, model["embedding"])
            for twins in taps, source.model.biases.view(-1, filters):
                twins[:, half : 2 * half] = twins[:, :half]
            heads = source.model.heads.weight.view(codes, -1, filters)
            heads[..., half : 2 * half] = -heads[..., :half].mul_(1e9)
        sums.append(source(everyone(side), bound=1))
    assert np.linalg.norm(sums[0] - sums[1]) <= 1


@pytest.mark.parametrize("extreme", EXTREMES)
@pytest.mark.parametrize("statistic", ["patients", "labels", "words"])
def test_one_extreme_patient_moves_a_count_by_at_most_the_bound(statistic, extreme):
    sides = [hold(make_study(), t) for t in (REPORTS, add_patient(REPORTS, **EXTREMES[extreme]))]
    for bound in 0.01, 1, 2:
        without, with_them = (side.count(statistic)(everyone(side), bound=bound) for side in sides)
        assert without.shape == with_them.shape
        assert np.linalg.norm(with_them - without) <= bound


def one_patient_at_a_time(model, study, reports, bound):
    """The definition: autograd on the mean loss of each patient, then one clip."""
    total = 0
    for _, own in reports.group_by("patient_id"):
        alone = hold(study, own)
        labels = torch.from_numpy(alone.patients.labels).to(trainable(model)[0].device)
        loss = total_loss(model.score(alone.corpus, np.arange(len(labels))), labels).mean()
        pieces = torch.autograd.grad(loss, trainable(model), materialize_grads=True)
        gradient = (
            torch.cat([piece.to_dense().flatten() for piece in pieces]).double().cpu().numpy()
        )
        total += gradient * min(1, bound * (1 - MARGIN) / (np.linalg.norm(gradient) + 1e-300))
    return total


@pytest.mark.parametrize("bound", [0.01, 1e3])
def test_the_sum_equals_autograd_with_many_labels_missing(world, bound):
    study, holdings, blueprint = world
    if study.model.kind == "mtcnn":
        pytest.skip("autograd cannot see its search, so it is compared with Opacus instead")
    rng = np.random.default_rng(1)
    reports = add_patient(
        make_reports(25, seed=1), make_reports(40)["text"][:50].to_list(), **LABELS
    )
    reports = reports.with_columns(
        pl.when(pl.Series(rng.random(len(reports)) > 0.4)).then(task).alias(task) for task in LABELS
    )
    others = hold(study, reports, holdings.device)
    source = gradients_at(others, blueprint, WEIGHTS["ordinary"])
    reference = assemble_coder(study, blueprint, read_weights(source.model)).to(holdings.device)
    expected = one_patient_at_a_time(reference, study, reports, bound)
    found = source(everyone(others), bound=bound)
    error = 0.1 if getattr(study.model, "precision", None) == "bfloat16" else 2e-5
    assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected)


def test_a_record_with_no_label_adds_nothing(world):
    study, holdings, blueprint = world
    unlabelled = hold(study, add_patient(REPORTS.clear(), [TEXT]), holdings.device)
    assert not gradients_at(unlabelled, blueprint, WEIGHTS["ordinary"])(
        np.array([0]), bound=1
    ).any()


def test_only_the_sampled_patients_count(world):
    _, holdings, blueprint = world
    source, patients = gradients_at(holdings, blueprint, WEIGHTS["ordinary"]), everyone(holdings)
    odd, even, none, whole = (
        source(sample, bound=0.1)
        for sample in (patients[1::2], patients[::2], patients[:0], patients)
    )
    assert odd.any()
    assert not none.any()
    np.testing.assert_allclose(odd + even, whole, atol=1e-12)


class Tied(nn.Module):
    """Opacus misses the second use of the weight."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, inputs):
        return 5 * nn.functional.linear(self.layer(inputs).tanh(), self.layer.weight)


class Centred(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(dim=0) / 2)


def per_record(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, reduction="none")


def over_the_batch(outputs, targets):
    weights = torch.tensor([1.0, 1, 1, 50])[targets]
    return per_record(outputs, targets) * weights / weights.sum()


def numbers(count):
    return torch.randn(count, 4)


def tokens(count):
    return torch.randint(3, (count, 9))


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))


def padded():
    return nn.Sequential(nn.Embedding(3, 2, padding_idx=0), nn.Flatten(), nn.Linear(18, 4))


OWN_MODULES = {
    "plain": (mlp, per_record, numbers),
    "tied weights": (Tied, per_record, numbers),
    "mixes its batch": (lambda: Centred(4, 4), per_record, numbers),
    "loss over the batch": (mlp, over_the_batch, numbers),
    "in place": (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), mlp()), per_record, numbers),
    "repeated tokens": (lambda: nn.EmbeddingBag(3, 4, mode="sum"), per_record, tokens),
    "padding": (padded, per_record, tokens),
}


def own_source(name, inputs=None):
    """Return 12 patients with one record each, and one with 100."""
    torch.manual_seed(0)
    make, loss, draw = OWN_MODULES[name]
    inputs = draw(112) if inputs is None else inputs
    examples = list(zip(inputs, torch.randint(4, (112,)), strict=True))
    grouping = Grouping.of(pl.Series([*"abcdef", *"g" * 100, *"hijklm"]))[0]
    model = make()
    plain = make()
    plain.load_state_dict(model.state_dict())
    backward = vet(model, loss, examples, np.arange(6))
    return RecordGradients(backward, examples, grouping), backward, plain, examples, grouping


@pytest.mark.parametrize("name", OWN_MODULES)
def test_any_module_gets_the_gradients_of_one_record_at_a_time(name):
    source, backward, plain, examples, grouping = own_source(name)
    loss, expected = OWN_MODULES[name][1], 0
    for patient in range(13):
        own = [examples[record] for record in grouping.records_of(np.array([patient]))]
        mean = sum(loss(plain(x[None]), y[None]).sum() for x, y in own) / len(own)
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(mean, trainable(plain))])
        expected += gradient * min(1, 0.1 * (1 - MARGIN) / gradient.norm())
    np.testing.assert_allclose(source(np.arange(13), bound=0.1), expected, atol=1e-6)
    if name == "plain":
        assert backward.limit > 1


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 1e30])
def test_a_record_that_is_not_finite_harms_no_other(poison):
    inputs = numbers(112)
    inputs[50] = poison
    source = own_source("plain", inputs)[0]
    without, with_them = (
        source(np.delete(np.arange(13), 6), bound=1),
        source(np.arange(13), bound=1),
    )
    assert without.any()
    assert np.linalg.norm(with_them - without) <= 1


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(1), "Layer '1' .BatchNorm1d. mixes"),
        (nn.InstanceNorm1d(1, track_running_stats=True), "'1.running_mean' changes"),
    ],
)
def test_a_layer_that_remembers_records_is_refused_by_name(layer, message):
    model = nn.Sequential(nn.Unflatten(1, (1, 4)), layer, nn.Flatten(), nn.Linear(4, 4))
    with pytest.raises(EpsiloError, match=message):
        vet(model, per_record, [(torch.randn(4), 0)] * 3, np.arange(3))


def test_a_loss_that_is_averaged_is_refused():
    with pytest.raises(EpsiloError, match="one loss for each record"):
        vet(mlp(), nn.CrossEntropyLoss(), [(torch.randn(4), 0)] * 3, np.arange(3))

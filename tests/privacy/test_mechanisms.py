"""Each mechanism is charged for what the gate then does."""

import math

import numpy as np
import pytest
import torch
from dp_accounting import ComposedDpEvent, GaussianDpEvent, LaplaceDpEvent, pld
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats
from scipy.sparse import csr_array

from epsilo.client.removal import remove_patient
from epsilo.privacy.accounting import account, plan_epsilon
from epsilo.privacy.calibration import plan_study
from epsilo.privacy.clipping import Rule
from epsilo.privacy.correlation import Correlation
from epsilo.privacy.counts import RowSum
from epsilo.privacy.gate import Gate
from epsilo.privacy.mechanisms import BUILT_IN
from epsilo.privacy.noise import Lattice
from epsilo.privacy.policy import Refusal
from epsilo.privacy.quantisation import dequantise, measure_quantised, quantise
from epsilo.protocol.messages import Round, unpack
from epsilo.server.submission import submit
from epsilo.simulation.virtual import seeded_keys
from epsilo.study.errors import EpsiloError

from builders import (
    EACH_KIND,
    MODELS,
    add_patient,
    everyone,
    exact_blueprint,
    gradients_at,
    hold,
    make_plan,
    make_reports,
    make_study,
)
from federations import Consortium, ask, propose, round_of

BANDS = BUILT_IN["banded"].bands


def choosing(mechanism, noise="shared", **tables):
    privacy = {"epsilon": 3, "delta": 1e-5, "mechanism": mechanism, "noise": noise}
    return make_study(privacy=privacy, **tables)


def release(plan, rows, round=0, **options):
    (own,) = plan.releases
    gate = Gate(
        plan=plan,
        registries=1,
        parts={"training": np.arange(len(rows))},
        mask=lambda share: None,
        charge=lambda share: share,
        keys=seeded_keys(0),
        **options,
    )
    share = gate.release(own.statistic, round, RowSum(csr_array(rows)))
    return Lattice.of(plan, own, registries=1).decode(share)


@pytest.mark.parametrize("kind", EACH_KIND)
def test_a_curve_and_a_vote_together_stay_within_the_bound(kind):
    study, reports = make_study(model=MODELS[kind]), make_reports(8)
    sides = [
        hold(study, t)
        for t in (reports, add_patient(reports, ["left lung"] * 40, site=reports["site"][0]))
    ]
    blueprint, rule = exact_blueprint(sides[0]), Rule(curve=(1.0,) * 33, votes=True)
    for bound in 1e-3, 1, 1e3:
        without, with_them = (
            gradients_at(side, blueprint, lambda rng, size: rng.normal(0, 0.3, size))(
                everyone(side), bound=bound, rule=rule
            )
            for side in sides
        )
        assert (0.98 if bound <= 1 else 0) * bound < np.linalg.norm(with_them - without) <= bound
        assert bound == 1 or np.sign(without[-1]) == np.sign(bound - 1)


@given(st.lists(st.floats(width=32), min_size=3, max_size=3), st.floats(0.01, 100))
def test_no_vector_and_no_reach_takes_a_release_past_its_bound(vector, reach):
    curve = BUILT_IN["automatic"].describe()["curve"]
    plan = make_plan("local", noise_multiplier=0, adaptive=True, curve=curve)
    with np.errstate(all="ignore"):
        total = release(plan, np.nan_to_num([vector], posinf=1e300, neginf=-1e300), reach=reach)
    assert np.linalg.norm(total) <= 1


def test_one_patient_can_move_a_whole_registry_by_twice_the_bound_and_is_charged_so():
    plan = make_plan("local", noise_multiplier=0, unit="registry")
    moved = release(plan, [[5.0], [-50.0]]) - release(plan, [[5.0]])
    assert 1.99 < abs(moved.item()) <= 2
    sampled = make_plan(unit="registry", noise_multiplier=8, sampling_rate=0.01, steps=9)
    expected = account(sampling_rate=1, noise_multiplier=4, steps=9, delta=1e-6)
    assert plan_epsilon(sampled) == pytest.approx(expected)


def test_laplace_counts_are_bounded_in_l1_and_noised_at_the_scale_that_is_charged():
    exact = make_plan("local", statistic="labels", distribution="laplace", noise_multiplier=0)
    assert 0.999 < np.abs(release(exact, np.ones((1, 100)))).sum() <= 1
    plan = make_plan("local", statistic="labels", distribution="laplace", noise_multiplier=2)
    noise = release(plan, np.zeros((1, 200_000)))
    noise += np.random.default_rng(0).uniform(-1 / 64, 1 / 64, len(noise))
    fits = [
        stats.kstest(noise, "laplace", args=(0, off * 2**0.5)).pvalue for off in (1, 0.95, 1.05)
    ]
    assert fits[0] > 1e-3 > max(fits[1:])
    assert plan_epsilon(plan) == pytest.approx(2**-0.5, abs=1e-3)


def test_a_plan_with_laplace_counts_costs_what_an_event_accountant_says():
    plan = plan_study(choosing("laplace", "local"))
    events = [
        LaplaceDpEvent(r.noise_multiplier / math.sqrt(2))
        if r.distribution == "laplace"
        else GaussianDpEvent(r.noise_multiplier / math.sqrt(r.steps))
        for r in plan.by_part[0]
    ]
    assert sum(isinstance(event, LaplaceDpEvent) for event in events) == 2
    assert 2.99 < pld.PLDAccountant().compose(ComposedDpEvent(events)).get_epsilon(1e-5) < 3.001


def test_correlated_noise_is_white_under_its_matrix_and_patients_take_turns():
    names, steps = [str(number) for number in range(400)], 10
    plan = make_plan("local", bands=BANDS, steps=steps)
    correlation = Correlation(b"secret", BANDS, names)
    rows = np.hstack([np.eye(400), np.zeros((400, 20_000))])
    noise, sums = (
        np.array([release(plan, own, step, correlation=correlation) for step in range(steps)])
        for own in (0 * rows, rows)
    )
    column = np.pad(BANDS, (0, steps - len(BANDS))) / np.linalg.norm(BANDS)
    matrix = linalg.toeplitz(column, np.zeros(steps))
    np.testing.assert_allclose(np.cov(matrix @ noise), 4 * np.eye(steps), atol=0.15)
    assert noise.sum(axis=0).var() < 0.6 * 4 * steps
    turns = (sums - noise)[:, :400].round()
    worst = np.square(matrix @ turns).sum(axis=0).max()
    assert worst <= plan.releases[0].event.steps == 3
    assert (turns[:4].sum(axis=0) == 1).all()
    fewer = Correlation(b"secret", BANDS, names[1:])
    assert (fewer.whose_turn(2, np.arange(399)) + 1).tolist() == [
        i for i in turns[2].nonzero()[0] if i
    ]
    np.testing.assert_array_equal(fewer.draw(7, 9), Correlation(b"secret", BANDS, []).draw(7, 9))


@pytest.mark.parametrize(
    ("study", "reason"),
    [
        (choosing("laplace"), "do not add up"),
        (choosing("banded", "central"), "lasting secret"),
        (choosing("banded", federation={"min_registries": 2}), "every round"),
        (choosing("gausian"), "Did you mean 'gaussian'"),
        (choosing("gaussian", training={"strategy": "krum"}), "only their sum"),
        (choosing("gaussian", training={"quantise": 8}), "cancel exactly"),
    ],
)
def test_a_mode_in_which_the_analysis_fails_is_refused_with_the_reason(study, reason):
    with pytest.raises(EpsiloError, match=reason):
        plan_study(study)


@pytest.mark.parametrize(
    "fields",
    [
        {"distribution": "laplace"},
        {"bands": (1, 2)},
        {"curve": (2,) * 33},
        {"statistic": "words", "adaptive": True},
    ],
)
def test_a_release_that_its_charge_would_not_cover_cannot_be_written(fields):
    with pytest.raises(ValueError, match="validation error"):
        make_plan("local", **fields)


@pytest.mark.parametrize("mechanism", list(BUILT_IN)[1:])
def test_each_runs_in_a_real_federation_within_its_epsilon(tmp_path, mechanism):
    consortium, reaches = Consortium(tmp_path, patients=150), []

    def watch(name, request, reply):
        if request.metadata.message_type == Round.KIND:
            reaches.append(unpack(request.content, Round)[0].reach)
        return reply

    study = choosing(mechanism, "local" if mechanism == "laplace" else "shared")
    assert consortium.train(study, meddle=watch).state == "finished"
    assert all(2.99 < spent < 3.6 for spent in consortium.spent())
    assert (reaches[-1] > 1) == (mechanism == "adaptive")
    assert not any((consortium.homes["a"].folder / "noise").iterdir())


def test_correlated_noise_outlives_a_restart_and_stops_without_its_key_or_a_member(tmp_path):
    consortium = Consortium(tmp_path, "ab", patients=1)
    home, study = (
        consortium.homes["a"],
        choosing("banded", "local", federation={"min_registries": 1}),
    )
    propose(home, proposal := submit(consortium.hub, study))
    holdings = hold(study, make_reports(30))
    blueprint = exact_blueprint(holdings)
    size = sum(map(torch.numel, holdings.gradients(blueprint).model.parameters()))
    weights = np.zeros(size, np.float32)

    def answer(proposal, number, **fields):
        asked = round_of(
            proposal, "gradients", weights, number=number, blueprint=blueprint, **fields
        )
        return ask(home, asked, weights)

    first, second = (answer(proposal, number)[1].view(np.int32) for number in (0, 1))
    assert np.corrcoef(first, second)[0, 1] == pytest.approx(-0.447, abs=0.05)
    remove_patient(home, make_reports(1, seed=1)["patient_id"][0])
    assert answer(proposal, 1)[0] == "yes"
    (home.folder / "noise" / proposal.digest).unlink()
    assert answer(proposal, 2) == (Refusal.FAULT, None)

    plan = proposal.plan.model_copy(update={"noise": "shared"})
    shared = type(proposal)(
        **{n: getattr(proposal, n) for n in type(proposal).model_fields} | {"plan": plan}
    )
    assert propose(home, shared) == "yes"
    assert answer(shared, 0, roster=("a",)) == (Refusal.ROSTER, None)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=600), st.sampled_from([8, 16]))
def test_quantising_keeps_each_value_to_half_a_step(values, bits):
    packed = quantise(values := np.array(values), bits)
    assert len(packed) == measure_quantised(len(values), bits)
    error = np.abs(dequantise(packed, len(values), bits) - values).max()
    assert error <= np.abs(values).max() / (2**bits - 3) + 1e-30

import csv
import math

import numpy as np
import pytest
from opacus.accountants import PRVAccountant

from epsilo.privacy.accounting import account, plan_epsilon, state_guarantee
from epsilo.privacy.calibration import plan_study
from epsilo.privacy.charges import Charge, charge_plan
from epsilo.privacy.plan import Release
from epsilo.privacy.policy import Policy, Refusal, Refused
from epsilo.study.errors import EpsiloError

from builders import baseline_plan, make_plan, make_study


def independent_epsilon(plan, error=0.01):
    """Opacus's upper bound, which is at most twice `error` over the truth."""
    epsilons = []
    for part in plan.by_part:  # a patient is in one
        accountant = PRVAccountant()
        accountant.history = [(r.noise_multiplier, r.sampling_rate, r.steps) for r in part]
        epsilons.append(accountant.get_epsilon(plan.delta, eps_error=error))
    return np.array(epsilons)


def test_epsilon_meets_every_reference_figure(public_data):
    with (public_data.parent / "accounting-reference.csv").open() as file:
        rows = list(csv.DictReader(line for line in file if not line.startswith("#")))
    assert len(rows) > 10
    for row in rows:
        epsilon = account(
            sampling_rate=float(row["sampling_rate"]),
            noise_multiplier=float(row["noise_multiplier"]),
            steps=int(row["steps"]),
            delta=float(row["delta"]),
        )
        assert float(row["eps_lower"]) <= epsilon <= float(row["eps_upper"]) + 0.011, row


def test_the_baseline_costs_epsilon_one():
    assert 0.998 < plan_epsilon(baseline_plan()) < 1.002


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", [0.5, 1, 3, 8])
@pytest.mark.parametrize("sampling_rate", [1, 0.2])
def test_an_independent_accountant_gives_no_more_than_the_target(target, sampling_rate):
    training = {"rounds": 10, "sampling_rate": sampling_rate}
    plan = plan_study(make_study(privacy={"epsilon": target, "delta": 1e-5}, training=training))
    assert 0.995 * target < plan_epsilon(plan) <= target
    training, held_back = independent_epsilon(plan) - 0.01
    assert target - 0.02 < training <= target + 1e-3
    assert target - 0.02 < held_back <= target + 1e-3


@pytest.mark.parametrize(("noise", "sampling_rate"), [("shared", 1), ("local", 1), ("local", 0.5)])
def test_a_patient_in_two_registries_may_be_trained_on_at_one_and_held_back_at_the_other(
    noise, sampling_rate
):
    privacy = {"epsilon": 3, "delta": 1e-5, "noise": noise, "overlap": 2}
    plan = plan_study(
        make_study(privacy=privacy, training={"rounds": 5, "sampling_rate": sampling_rate})
    )
    both = tuple(release.model_copy(update={"part": "training"}) for release in plan.releases)
    assert plan_epsilon(plan.model_copy(update={"releases": both})) <= plan_epsilon(plan, 2) + 1e-3
    assert 2.99 < plan_epsilon(plan, 2) <= 3


def test_ten_rounds_of_twenty_local_steps_cost_what_two_hundred_steps_do():
    privacy = {"epsilon": 2, "noise": "local"}
    nested, flat = (
        plan_study(make_study(privacy=privacy, training=training))
        for training in ({"rounds": 10, "local_steps": 20}, {"rounds": 200})
    )
    assert nested.releases == flat.releases
    assert plan_epsilon(nested) == plan_epsilon(flat)


@pytest.mark.parametrize("noise", ["shared", "central"])
def test_local_steps_need_local_noise(noise):
    study = make_study(privacy={"epsilon": 2, "noise": noise}, training={"local_steps": 2})
    with pytest.raises(EpsiloError, match="one step a round"):
        plan_study(study)


def test_a_study_costs_the_dearest_of_its_parts():
    plan = make_plan()
    held = Release(statistic="labels", part="held_back", bound=1, noise_multiplier=3)
    both = plan.model_copy(update={"releases": (*plan.releases, held)})
    assert plan_epsilon(both) == plan_epsilon(plan)


def test_central_noise_promises_the_coordinator_nothing():
    central, shared = (state_guarantee(make_plan(noise)) for noise in ("central", "shared"))
    assert math.isinf(central.coordinator)
    assert central.public == shared.public == shared.coordinator < math.inf


@pytest.mark.parametrize(("noise", "expected"), [("local", 1.44), ("shared", 2.12)])
def test_a_patient_in_two_registries_bears_more(noise, expected):
    assert state_guarantee(baseline_plan(noise)).in_two == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_a_study_can_be_calibrated_for_patients_in_several_registries(noise):
    plan = plan_study(make_study(privacy={"epsilon": 3, "noise": noise, "overlap": 3}))
    assert 2.99 < plan_epsilon(plan, 3) <= 3


def test_five_baseline_studies_cost_far_less_than_their_sum():
    one = charge_plan(baseline_plan(), delta=1e-6)
    assert one.slack == pytest.approx(1e-9)
    assert sum([one] * 5, Charge()).epsilon(1e-6) == pytest.approx(2.41, abs=0.01)
    assert 5 * plan_epsilon(baseline_plan().model_copy(update={"delta": 2e-7})) == pytest.approx(
        5.42, abs=0.02
    )


@pytest.mark.parametrize("delta", [1e-2, 1e-4, 1e-6, 1e-8])
def test_a_charge_is_never_below_the_plans_epsilon_at_any_delta(delta):
    plan = make_plan(sampling_rate=0.02, noise_multiplier=1, steps=100, delta=delta)
    assert charge_plan(plan, delta=1e-6).epsilon(delta) >= plan_epsilon(plan)


def test_an_unsampled_plan_is_charged_exactly():
    plan = make_plan(steps=9)
    assert charge_plan(plan, delta=1e-6) == Charge(mu_squared=9 / 4, slack=0)


@pytest.mark.parametrize(
    ("plan", "refusal"),
    [
        (make_plan("central"), Refusal.CENTRAL_NOISE),
        (make_plan(noise_multiplier=0), Refusal.BUDGET),
        (make_plan(steps=100), Refusal.BUDGET),
    ],
)
def test_the_default_policy_refuses(plan, refusal):
    with pytest.raises(Refused) as refused:
        Policy(max_epsilon=8).check(plan, spent=[])
    assert refused.value.refusal == refusal


def test_a_policy_enforces_its_number_of_colluders():
    policy = Policy(max_epsilon=8, colluders=2)
    assert policy.check(make_plan(colluders=2), spent=[]).mu_squared == 0.25
    with pytest.raises(Refused, match="colluders"):
        policy.check(make_plan(colluders=1), spent=[])


def test_the_study_that_would_cross_the_limit_is_refused():
    policy, plan = Policy(max_epsilon=2.5, delta=1e-6), baseline_plan()
    spent = Charge()
    for _ in range(5):
        spent += policy.check(plan, spent=[spent])
    with pytest.raises(Refused, match="limit"):
        policy.check(plan, spent=[Charge(), spent])

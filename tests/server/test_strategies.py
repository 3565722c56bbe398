from functools import partial

import numpy as np
import pytest

from epsilo.models.design import design_coder
from epsilo.models.saved import load_model
from epsilo.privacy.calibration import plan_study
from epsilo.protocol.messages import Reply, Round, unpack
from epsilo.server import strategies
from epsilo.server.descent import Descent
from epsilo.server.journal import DurableJournal
from epsilo.server.studies import wait
from epsilo.server.submission import submit
from epsilo.simulation.virtual import engage, federate
from epsilo.study.errors import EpsiloError
from epsilo.study.schema import Training

from builders import hold, make_reports, make_study
from federations import Consortium


def local(epsilon=8, **training):
    privacy = {"epsilon": epsilon, "delta": 1e-5, "noise": "local"}
    return make_study(privacy=privacy, training={"rounds": 3, "local_steps": 2} | training)


def start(registries):
    zeros, names = np.zeros(3, np.float32), tuple("abcdef"[:registries])
    return Descent(
        blueprint="",
        step_size=1 / registries,
        momentum=0,
        weights=zeros,
        velocity=zeros,
        roster=names,
    )


def train(study, seeds=(0, 1, 2)):
    registries = {str(n): hold(study, make_reports(40, seed)) for n, seed in enumerate(seeds)}
    engagements, design = (
        engage(registries, plan_study(study), study, 0),
        partial(design_coder, study, seed=0),
    )
    return federate(engagements, study.training, design, seed=0).weights


@pytest.mark.parametrize("name", strategies.FLOWERS)
def test_each_finds_the_minimum_that_registries_share(name):
    descent, training = start(5), Training(strategy=name)
    for round in range(120):
        sums = dict.fromkeys(descent.roster, 0.2 * (descent.weights - 1.0))
        descent = strategies.combine(descent, sums, training)
        descent = type(descent)(**vars(descent) | {"round": round + 1})
    np.testing.assert_allclose(descent.weights, 1, atol=0.05)


@pytest.mark.parametrize("name", ["fedavg", "trimmed-mean", "median", "krum"])
def test_the_robust_ones_ignore_a_wild_registry(name):
    sums = dict.fromkeys("abcd", np.ones(3)) | {"e": np.full(3, 1e6)}
    weights = strategies.combine(start(5), sums, Training(strategy=name)).weights
    assert np.allclose(weights, -1) == (name != "fedavg")


def test_fedavg_is_our_own_step_without_momentum():
    ours, flowers = (train(local(strategy=s, momentum=0)) for s in ("nesterov", "fedavg"))
    np.testing.assert_allclose(flowers, ours, atol=1e-4)


def test_fedprox_pulled_all_the_way_back_moves_half_as_far():
    start, plain, pulled = (
        train(local(np.inf, rounds=1, learning_rate=rate, **keys))
        for rate, keys in (
            (1e-9, {"strategy": "fedavg"}),
            (0.1, {"strategy": "fedavg"}),
            (0.1, {"strategy": "fedprox", "strategy_options": {"proximal_mu": 1}}),
        )
    )
    assert np.linalg.norm(pulled - start) / np.linalg.norm(plain - start) == pytest.approx(
        0.5, abs=0.02
    )


def test_scaffold_keeps_local_steps_nearer_to_pooled_ones():
    def weights(strategy, rounds, local_steps):
        keys = {"rounds": rounds, "local_steps": local_steps, "learning_rate": 40}
        return train(local(np.inf, strategy=strategy, **keys))

    pooled = weights("fedavg", 24, 1)
    plain, corrected = (np.linalg.norm(weights(s, 6, 4) - pooled) for s in ("fedavg", "scaffold"))
    assert corrected < 0.7 * plain


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "scaffold"])
def test_a_real_study_keeps_its_strategys_state_and_sends_quantised_shares(tmp_path, name):
    consortium, kept, sent = Consortium(tmp_path, max_epsilon=9, auto_approve=9), [], []
    proposal = submit(consortium.hub, local(strategy=name, quantise=8))

    def watch(registry, request, reply):
        if (
            request.metadata.message_type == Round.KIND
            and unpack(request.content, Round)[0].number == 2
        ):
            kept.append(DurableJournal(consortium.hub, proposal.digest).restore())
            sent.append(unpack(reply.content, Reply)[1].nbytes)
        return reply

    assert consortium.conduct(proposal, watch).state == "finished"
    size = len(kept[0].weights)
    assert sum(array.size == size and array.any() for array in kept[0].memory.values()) >= 2
    assert size < sent[0] < 1.1 * size
    assert load_model(wait(consortium.hub, "trial")).coder.words.any()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy": "fedavgn"}, "Did you mean"),
        ({"strategy": "trimmed-mean", "strategy_options": {"beta": 0.7}}, "beta"),
        ({"strategy": "median", "strategy_options": {"colour": 1}}, "colour"),
        ({"strategy": "fedavg", "strategy_options": {"fraction_train": 0}}, "no finite model"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused_at_submission(tmp_path, keys, message):
    with pytest.raises(EpsiloError, match=message):
        submit(Consortium(tmp_path, patients=1).hub, local(**keys))

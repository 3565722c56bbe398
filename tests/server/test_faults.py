"""Studies that meet late, faulty, departing and restarting parties."""

import itertools
import shutil

import numpy as np
import pytest

from epsilo.client import studies
from epsilo.models.saved import load_model
from epsilo.models.weights import read_weights
from epsilo.protocol.flower import Error, Message
from epsilo.protocol.identity import Identity, digest
from epsilo.protocol.messages import Challenge, Introduction, Reply, Round, pack, to_array, unpack
from epsilo.server import app, members
from epsilo.server.studies import study_folder, wait
from epsilo.server.submission import submit
from epsilo.study.errors import EpsiloError

from builders import MODELS, make_reports, make_study
from federations import Consortium, add, events

SIX_ROUNDS = {"rounds": 6}


def gradient_round(request):
    if request.metadata.message_type == Round.KIND:
        round = unpack(request.content, Round)[0]
        return round if round.statistic == "gradients" else None
    return None


def rounds_released(home):
    return [
        entry["round"] for entry in events(home, "released") if entry["statistic"] == "gradients"
    ]


class Killed(BaseException):
    pass


def test_a_coordinator_killed_while_aggregating_goes_on_and_spends_once(tmp_path, monkeypatch):
    consortium = Consortium(tmp_path)
    proposal, advance = submit(consortium.hub, make_study(training=SIX_ROUNDS)), app.advance

    def die_in_round_three(descent, gradient):
        if descent.round == 3:
            raise Killed
        return advance(descent, gradient)

    with monkeypatch.context() as patch:
        patch.setattr(app, "advance", die_in_round_three)
        with pytest.raises(Killed):
            consortium.conduct(proposal)
    spent = consortium.spent()
    assert consortium.conduct(proposal).state == "finished"
    assert consortium.spent() == spent == pytest.approx([3, 3], abs=1e-4)
    assert rounds_released(consortium.homes["a"]) == [0, 1, 2, 3, 4, 5]
    assert not events(consortium.homes["a"], "round refused")


def test_a_coordinator_with_an_old_checkpoint_loses_rounds_but_repeats_none(tmp_path):
    consortium = Consortium(tmp_path)
    proposal = submit(consortium.hub, make_study(training=SIX_ROUNDS))
    checkpoint = study_folder(consortium.hub, proposal.digest) / "checkpoint.safetensors"

    def back_up_then_die(name, request, reply):
        if (round := gradient_round(request)) and name == "b":
            if round.number == 1:
                shutil.copy(checkpoint, tmp_path / "old")
            if round.number == 3:
                raise Killed
        return reply

    with pytest.raises(Killed):
        consortium.conduct(proposal, back_up_then_die)
    shutil.copy(tmp_path / "old", checkpoint)
    assert str(consortium.conduct(proposal)) == "finished. 3 of 6 rounds were lost."
    assert rounds_released(consortium.homes["a"]) == [0, 1, 2, 3, 4, 5]


def test_showing_anothers_card_gets_a_node_none_of_their_requests(tmp_path):
    consortium, asked = Consortium(tmp_path, "abc"), set()

    def c_poses_as_a(name, request, reply):
        if name != "c":
            return reply
        asked.add(request.metadata.message_type)
        own = unpack(reply.content, Introduction)[0]
        stolen = own.model_copy(update={"member": consortium.homes["a"].identity.member})
        return Message(pack(stolen), reply_to=request)

    study = make_study(federation={"registries": ["a", "b"]})
    assert consortium.train(study, meddle=c_poses_as_a).state == "finished"
    assert asked == {Challenge.KIND}


def test_with_a_quorum_the_study_goes_on_and_the_lost_round_is_used_up(tmp_path):
    consortium, rosters = Consortium(tmp_path, "abcd"), {}

    def d_is_late_once(name, request, reply):
        if round := gradient_round(request):
            rosters[round.number] = "".join(round.roster)
            if (name, round.number) == ("d", 1):
                return None
        return reply

    study = make_study(training=SIX_ROUNDS, federation={"min_registries": 3, "deadline": 0.2})
    status = consortium.train(study, meddle=d_is_late_once)
    assert (status.state, status.detail) == (
        "finished",
        "d was left out of a round: it missed the deadline. 1 of 6 rounds were lost.",
    )
    assert rosters == {0: "abcd", 1: "abcd", 2: "abc", 3: "abcd", 4: "abcd", 5: "abcd"}
    assert np.abs(read_weights(load_model(wait(consortium.hub, "trial")).coder)).max() < 100


def test_without_a_quorum_the_study_waits_past_the_deadline(tmp_path):
    consortium, faults = Consortium(tmp_path, "abcd"), itertools.count()

    def d_fails_once(name, request, reply):
        if gradient_round(request) and name == "d" and next(faults) == 0:
            return Message(Error(0, "node lost"), reply_to=request)
        return reply

    status = consortium.train(make_study(federation={"deadline": 0.1}), meddle=d_fails_once)
    assert (status.state, status.detail) == ("finished", "")
    assert rounds_released(consortium.homes["d"]) == [0, 1, 2]


FAULTS = {
    "NaN": lambda share: np.full(len(share), np.nan, np.float32),
    "the wrong shape": lambda share: share[:-1],
}


def spoil(identity, fault):
    def meddle(name, request, reply):
        if name != "b" or not gradient_round(request):
            return reply
        signed, share = unpack(reply.content, Reply)
        answer = signed.answer.model_copy(update={"share": digest((share := fault(share)).data)})
        return Message(pack(Reply.of(answer, identity), to_array(share)), reply_to=request)

    return meddle


@pytest.mark.parametrize("fault", FAULTS)
def test_with_local_noise_a_faulty_registry_is_named_and_left_out(tmp_path, fault):
    consortium = Consortium(tmp_path, "abc")
    study = make_study(privacy={"epsilon": 3, "delta": 1e-5, "noise": "local"})
    status = consortium.train(study, meddle=spoil(consortium.homes["b"].identity, FAULTS[fault]))
    assert status.state == "finished"
    assert "b was left out of a round: its share has the wrong type or shape" in status.detail
    assert np.isfinite(read_weights(load_model(wait(consortium.hub, "trial")).coder)).all()


def test_a_reply_signed_by_another_is_not_used(tmp_path):
    consortium = Consortium(tmp_path)
    status = consortium.train(make_study(), meddle=spoil(Identity("b"), lambda share: share))
    assert status.state == "failed"
    assert "not signed by it" in status.detail


@pytest.mark.parametrize(("quorum", "state"), [(2, "finished"), (3, "failed")])
@pytest.mark.parametrize("how", ["withdrawn", "revoked"])
def test_a_registry_that_leaves_ends_the_study_only_below_the_quorum(tmp_path, how, quorum, state):
    consortium = Consortium(tmp_path, "abc")

    def leave_after_round_one(name, request, reply):
        if name == "c" and (round := gradient_round(request)) and round.number == 1:
            if how == "revoked":
                members.revoke(consortium.hub, "c")
            else:
                studies.decline(home := consortium.homes["c"], studies.find_named(home, "trial"))
        return reply

    study = make_study(training=SIX_ROUNDS, federation={"min_registries": quorum})
    status = consortium.train(study, meddle=leave_after_round_one)
    assert status.state == state
    assert how in status.detail
    assert rounds_released(consortium.homes["c"]) == [0, 1]


def test_central_noise_runs_only_where_the_policy_trusts_the_coordinator(tmp_path):
    consortium = Consortium(tmp_path)
    study = make_study(privacy={"epsilon": 3, "delta": 1e-5, "noise": "central"})
    assert "does not trust" in consortium.train(study).detail
    for home in consortium.homes.values():
        home.set_policy(trusts_coordinator=True)
    assert consortium.train(study).state == "finished"


def test_a_study_may_name_its_registries(tmp_path):
    consortium = Consortium(tmp_path, "abc")
    assert consortium.train(make_study(federation={"registries": ["c", "a"]})).state == "finished"
    assert [spent > 0 for spent in consortium.spent()] == [True, False, True]
    with pytest.raises(EpsiloError, match="'z' is not enrolled"):
        submit(consortium.hub, make_study(federation={"registries": ["z"]}))


def test_next_years_model_starts_from_this_years_and_names_it(tmp_path):
    consortium = Consortium(tmp_path, max_epsilon=3)
    consortium.train(make_study())
    parent = load_model(wait(consortium.hub, "trial", tmp_path / "parent"))
    for home in consortium.homes.values():
        add(home, make_reports(30, seed=9), cohort="next")
    model = MODELS["linear"] | {"start": str(tmp_path / "parent")}
    data, training = (
        {"dataset": "pathology", "cohorts": ["next"]},
        {"rounds": 1, "learning_rate": 1e-3},
    )
    proposal = submit(
        consortium.hub, make_study(name="next", model=model, data=data, training=training)
    )
    assert str(tmp_path) not in proposal.model_dump_json()
    assert list(proposal.plan.by_statistic) == ["patients", "gradients", "quality"]
    assert consortium.conduct(proposal).state == "finished"

    child = load_model(folder := wait(consortium.hub, "next"))
    np.testing.assert_allclose(read_weights(child.coder), read_weights(parent.coder), atol=0.01)
    assert f"| trial | `{parent.sha256}` | all at the time | 3 |" in (folder / "card.md").read_text(
        "utf-8"
    )
    assert max(consortium.spent()) <= 3
    with pytest.raises(EpsiloError, match="other inputs, tasks"):
        submit(consortium.hub, make_study(model=model, tasks={"site": {"codes": "icd-o-3-site"}}))

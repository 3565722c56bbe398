"""From a study's end to a model in service."""

from dataclasses import replace

import numpy as np
import pytest

from epsilo.client import oversight, shelf
from epsilo.client.adaptation import adapt
from epsilo.client.quality_log import open_quality_log
from epsilo.evaluation.measurement import evaluate
from epsilo.evaluation.verdicts import Gates
from epsilo.models.saved import load_model
from epsilo.privacy.calibration import plan_study
from epsilo.privacy.policy import Refusal
from epsilo.protocol.messages import Ending, Round, unpack_raw
from epsilo.server.studies import wait
from epsilo.server.submission import submit
from epsilo.study.errors import EpsiloError

from builders import MODELS, make_model, make_study
from federations import Consortium, ask, events, propose, round_of

TRAINING = {"rounds": 6, "held_back": 0.4}


@pytest.fixture
def trained(tmp_path):
    consortium = Consortium(tmp_path, patients=200, max_epsilon=30, auto_approve=30)
    study = make_study(training=TRAINING, privacy={"epsilon": 8, "delta": 1e-5})
    assert consortium.train(study).state == "finished"
    return consortium, wait(consortium.hub, "trial")


def test_a_study_ends_with_figures_inside_its_epsilon_and_delivers_its_model(trained):
    consortium, folder = trained
    model = load_model(folder)
    assert consortium.spent() == [pytest.approx(8, abs=1e-3)] * 2
    exact = []
    for home in consortium.homes.values():
        delivered = shelf.find_model(home, "trial")
        assert load_model(delivered.folder).sha256 == delivered.sha256 == model.sha256
        assert shelf.in_service(home) is None
        assert events(home, "released")[-1]["statistic"] == "quality"
        exact.append(evaluate(model, oversight.read_held_back(home, model)).tasks["site"])
    own = model.assessment.tasks["site"]
    assert own.patients == pytest.approx(sum(figures.patients for figures in exact), abs=25)
    mean = np.mean([figures.accuracy.value for figures in exact])
    assert own.figures.accuracy.value == pytest.approx(mean, abs=0.15)
    card = (folder / "card.md").read_text(encoding="utf-8")
    for expected in (
        str(own.figures.accuracy),
        home.identity.member.fingerprint,
        "| held back | 1 |",
    ):
        assert expected in card


def test_promotion_is_gated_and_undone_and_nothing_of_it_is_sent(trained, tmp_path):
    home, folder = trained[0].homes["a"], trained[1]
    head, good = home.log.head(), load_model(folder).sha256
    (bad := make_model(training=TRAINING)).save(tmp_path / "bad")
    assert not oversight.promote(home, folder, Gates(require=[{"accuracy": 0.99}])).passed
    assert shelf.in_service(home) is None
    assert oversight.promote(home, folder).passed
    assert not oversight.promote(home, tmp_path / "bad").passed
    assert shelf.in_service(home) == good
    oversight.promote(home, tmp_path / "bad", force=True, by="ann")
    assert shelf.find_model(home, "current").sha256 == bad.sha256
    assert shelf.roll_back(home).sha256 == shelf.in_service(home) == good
    assert shelf.roll_back(home) is None
    with pytest.raises(EpsiloError, match="nothing to roll back"):
        shelf.roll_back(home)

    entries = open_quality_log(home).verify()
    assert [entry.event for entry in entries] == [
        "verdict",
        *["verdict", "promoted"] * 2,
        *["rolled back"] * 2,
    ]
    verdict = entries[3].details
    assert (verdict["model"], verdict["against"]) == (bad.sha256, good)
    assert verdict.keys() >= {"data", "thresholds", "epsilon"}
    assert home.log.head() == head


def test_an_adapted_model_is_not_judged_on_patients_that_it_may_have_seen(trained):
    home, model = trained[0].homes["a"], load_model(trained[1])
    with pytest.raises(EpsiloError, match="under 'rcae'"):
        oversight.read_held_back(home, model, by=["sex", "rcae"])
    with pytest.raises(EpsiloError, match="has not seen"):
        oversight.read_held_back(home, adapt(model, home.folder.parent / "import.parquet"))


def test_an_evaluation_only_study_scores_an_existing_model_and_is_charged(trained):
    consortium, folder = trained
    model = {"words": 150, "start": str(folder)}
    study = make_study(name="again", model=model, training=TRAINING | {"rounds": 0})
    assert list(plan_study(study).by_statistic) == ["quality"]
    assert consortium.train(study).state == "finished"
    before, after = load_model(folder), load_model(wait(consortium.hub, "again"))
    assert (before.coder.words == after.coder.words).all()
    assert after.assessment.tasks["site"].patients == pytest.approx(160, abs=60)
    assert after.provenance.ancestors[0].sha256 == before.sha256
    assert shelf.find_model(consortium.homes["a"], "again").sha256 == after.sha256
    assert min(consortium.spent()) > 8.5
    with pytest.raises(EpsiloError, match="trained on some of those patients"):
        submit(consortium.hub, make_study(model=model, training={"rounds": 0, "held_back": 1}))


def test_a_lost_evaluation_does_not_lose_the_model(tmp_path):
    def lose(name, request, reply):
        is_evaluation = request.metadata.message_type == Round.KIND and (
            b'"quality"' in unpack_raw(request.content)[0]
        )
        return None if name == "c" and is_evaluation else reply

    consortium = Consortium(tmp_path, "abc")
    study = make_study(federation={"min_registries": 2, "deadline": 3})
    status = consortium.train(study, meddle=lose)
    assert status.state == "finished"
    assert "evaluation was lost" in status.detail
    assert load_model(wait(consortium.hub, "trial")).assessment is None


def test_a_model_of_another_study_or_with_a_false_card_is_not_taken(tmp_path):
    consortium = Consortium(tmp_path, "a")
    home, proposal = consortium.homes["a"], submit(consortium.hub, make_study())
    propose(home, proposal)
    ask(home, round_of(proposal))
    ending = Ending(proposal=proposal.digest, outcome="finished")
    assert ask(home, ending)[0] == "pending"
    model, roster = make_model(), {"a": home.identity.member.fingerprint}
    true = model.provenance.model_copy(update={"registries": roster})
    boast = true.model_copy(update={"guarantee": true.guarantee.model_copy(update={"public": 0.1})})
    others = make_model(name="other"), model, replace(model, provenance=boast)
    for packed in (
        *(other.packed for other in others),
        (own := replace(model, provenance=true).packed),
    ):
        sent = ending.model_copy(update={"model": packed.record.decode()})
        weights = np.frombuffer(packed.weights, np.uint8)
        assert ask(home, sent, weights[:-1])[0] == Refusal.MALFORMED
        assert ask(home, sent, weights)[0] == ("yes" if packed is own else Refusal.MALFORMED)
    assert [model.sha256 for model in shelf.list_models(home)] == [own.sha256]


@pytest.mark.parametrize("kind", ["linear", "mtcnn"])
def test_an_abstaining_classifiers_penalties_follow_noised_releases(tmp_path, kind):
    consortium = Consortium(tmp_path, patients=100, max_epsilon=1000, auto_approve=1000)
    study = make_study(
        model=MODELS[kind],
        privacy={"epsilon": 100, "delta": 1e-5},
        abstention={"method": "classifier"},
    )
    assert consortium.train(study).state == "finished"
    assert consortium.spent()[0] == pytest.approx(100, rel=1e-4)
    released = [event["statistic"] for event in events(consortium.homes["a"], "released")]
    assert released[3:] == [*["gradients", "retained"] * 2, "gradients", "quality"]
    penalties = load_model(wait(consortium.hub, "trial")).coder.penalties
    assert penalties[1].item() == pytest.approx(5 * 0.8**2)  # so early, it is far from its target

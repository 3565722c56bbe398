"""Budget is never given back, and no round is answered in two ways."""

import errno
import os
import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from epsilo.client import enrolment, registry, studies
from epsilo.client.home import RegistryHome
from epsilo.client.removal import remove_patient
from epsilo.client.store import add_records
from epsilo.privacy.ledger import Ledger
from epsilo.privacy.policy import Refusal
from epsilo.protocol.identity import Identity
from epsilo.protocol.log import Log
from epsilo.protocol.messages import Answer, Head, Inquiry, Reply
from epsilo.server import members
from epsilo.server.studies import cancel
from epsilo.server.submission import submit
from epsilo.study.errors import EpsiloError

from builders import make_reports, make_study
from federations import Consortium, add, ask, events, propose, round_of


@pytest.fixture
def alone(tmp_path):
    consortium = Consortium(tmp_path, "a", max_epsilon=4)
    return consortium, consortium.homes["a"]


@pytest.fixture
def approved(alone):
    consortium, home = alone
    proposal = submit(consortium.hub, make_study())
    assert propose(home, proposal) == "yes"
    return home, proposal


def test_the_whole_plan_is_charged_at_the_first_release_and_not_before(approved):
    home, proposal = approved
    assert home.budget().epsilon_spent == 0
    assert ask(home, round_of(proposal))[0] == "yes"
    assert home.budget().epsilon_spent == pytest.approx(3, abs=1e-4)
    assert ask(home, round_of(proposal, "labels"))[0] == "yes"
    assert home.budget().epsilon_spent == pytest.approx(3, abs=1e-4)


def test_a_retry_gets_the_stored_bytes_and_another_request_gets_none(approved):
    home, proposal = approved
    first, again = (ask(home, round_of(proposal, "labels"))[1] for _ in range(2))
    np.testing.assert_array_equal(first, again)
    assert ask(home, round_of(proposal, "labels", blueprint="x")) == (Refusal.ROUND_USED, None)
    shutil.rmtree(home.folder / "outbox")
    assert ask(home, round_of(proposal, "labels")) == (Refusal.ROUND_USED, None)


def disk_full(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (registry, "write_private"),
        (Ledger, "reserve"),
        (Ledger, "use_up"),
        (Log, "append"),
        (registry.DurableRegistry, "_tidy_outbox"),
        (registry.DurableRegistry, "head"),
    ],
)
def test_a_failure_at_any_boundary_sends_nothing_and_loses_nothing(
    approved, monkeypatch, owner, step
):
    home, proposal = approved
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, disk_full)
        assert ask(home, round_of(proposal, "labels")) == (Refusal.FAULT, None)
    assert len({ask(home, round_of(proposal, "labels"))[1].tobytes() for _ in range(2)}) == 1
    assert len(events(home, "released")) == len(events(home, "charged")) == 1
    assert home.budget().epsilon_spent == pytest.approx(3, abs=1e-4)


def test_racing_processes_release_one_payload(approved):
    home, proposal = approved
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: ask(home, round_of(proposal, "words")), range(6)))
    assert len({share.tobytes() for _, share in answers if share is not None}) == 1
    assert len(events(home, "released")) == 1


def test_of_two_racing_studies_only_the_one_that_fits_begins(alone):
    consortium, home = alone
    proposals = [submit(consortium.hub, make_study(name=name)) for name in "xy"]
    assert [propose(home, proposal) for proposal in proposals] == ["yes", "yes"]
    with ThreadPoolExecutor(2) as pool:
        verdicts = {verdict for verdict, _ in pool.map(lambda p: ask(home, round_of(p)), proposals)}
    assert verdicts == {"yes", Refusal.BUDGET}
    assert home.budget().epsilon_spent < 3.001


def test_a_study_over_one_registrys_limit_costs_nobody_anything(tmp_path):
    consortium = Consortium(tmp_path)
    consortium.homes["b"].set_policy(max_epsilon=3)
    status = consortium.train(make_study(privacy={"epsilon": 8, "delta": 1e-5}))
    assert (status.state, status.detail) == ("failed", f"b refused: {Refusal.BUDGET}.")
    assert consortium.spent() == [0, 0]
    assert consortium.train(make_study()).state == "finished"


def test_a_study_that_cannot_run_costs_nothing(alone):
    consortium, _ = alone
    study = make_study(model={"kind": "mtcnn"}, attachments={"encoder": '{"model_type": "bert"}'})
    proposal = submit(consortium.hub, make_study())
    fields = dict(proposal) | {"study": study}
    broken = type(proposal)(**{name: fields[name] for name in type(proposal).model_fields})
    assert propose(consortium.homes["a"], broken) == Refusal.REHEARSAL
    status = consortium.train(
        make_study(name="other", data={"dataset": "pathology", "text": "notes"})
    )
    assert Refusal.COLUMNS in status.detail
    assert consortium.spent() == [0]


def test_a_model_too_large_to_send_is_refused_before_it_is_proposed(alone):
    model = {
        "kind": "mtcnn",
        "words": 50_000,
        "embedding": 2048,
        "filters": 2048,
        "widths": [8] * 8,
    }
    with pytest.raises(EpsiloError, match="the most is 268,435,456"):
        submit(alone[0].hub, make_study(model=model))


def test_a_spent_cohort_leaves_next_years_patients_their_own_budget(alone):
    consortium, home = alone
    (first,) = home.cohorts()
    assert consortium.train(make_study()).state == "finished"
    old, new = make_reports(30, seed=1), make_reports(20, seed=7)
    remove_patient(home, old["patient_id"][0])
    assert add(home, old.vstack(new), cohort="next").new_patients == 20
    assert Refusal.BUDGET in consortium.train(make_study(name="all")).detail

    study = make_study(name="next", data={"dataset": "pathology", "cohorts": ["next"]})
    proposal = submit(consortium.hub, study)
    propose(home, proposal)
    case = studies.find(home, proposal.digest)
    assert len(registry.read_snapshot(home, study, case.snapshot).patients.grouping) == 20
    assert consortium.conduct(proposal).state == "finished"
    assert home.budget().cohorts == pytest.approx({first: 3, "next": 3}, abs=1e-4)


def test_one_ledger_covers_every_data_set(alone, tmp_path):
    consortium, home = alone
    consortium.train(make_study())
    make_reports(30, seed=1).write_csv(path := tmp_path / "renamed.csv")
    assert add_records(home, path, dataset="other", cohort="fresh").new_patients == 0
    study = make_study(name="again", data={"dataset": "other"})
    assert Refusal.BUDGET in consortium.train(study).detail


def copy_ledger(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def test_a_restored_copy_is_noticed_and_gives_nothing_back(alone, tmp_path):
    consortium, home = alone
    copy_ledger(home.folder / "ledger.db", tmp_path / "backup.db")
    assert consortium.train(make_study()).state == "finished"
    copy_ledger(tmp_path / "backup.db", home.folder / "ledger.db")
    assert consortium.spent() == [0]

    assert Refusal.RESTORED in consortium.train(make_study(name="meanwhile")).detail
    assert Refusal.BUDGET in consortium.train(make_study(name="again")).detail
    add(home, make_reports(5, seed=8), cohort="later")
    assert list(home.budget().cohorts.values()) == pytest.approx([3, 3], abs=1e-4)
    assert len(events(consortium.hub, "ledger restored")) == 1
    small = make_study(name="small", privacy={"epsilon": 1, "delta": 1e-5})
    assert consortium.train(small).state == "finished"


def test_a_copy_restored_in_mid_study_answers_no_round_again(approved, tmp_path):
    home, proposal = approved
    ask(home, round_of(proposal))
    copy_ledger(home.folder / "ledger.db", tmp_path / "backup.db")
    ask(home, round_of(proposal, "labels"))
    head = registry.DurableRegistry(home).head()
    witness = Reply.of(Answer(request="0" * 64, verdict="yes", head=head), home.identity)
    copy_ledger(tmp_path / "backup.db", home.folder / "ledger.db")
    assert ask(home, round_of(proposal, "labels", witness=witness)) == (Refusal.RESTORED, None)


def test_a_copy_from_before_the_proposal_is_not_offered_the_study_again(alone, tmp_path):
    consortium, home = alone
    home.set_policy(max_epsilon=8)
    copy_ledger(home.folder / "ledger.db", tmp_path / "backup.db")
    proposal = submit(consortium.hub, make_study())

    def die_while_counting(name, request, reply):
        if len(events(home, "released")) == 2:
            raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        consortium.conduct(proposal, die_while_counting)
    copy_ledger(tmp_path / "backup.db", home.folder / "ledger.db")
    assert consortium.conduct(proposal).state == "failed"
    assert not events(home, "released")


def test_restoring_the_ledger_alone_loses_no_later_import(alone, tmp_path):
    _, home = alone
    copy_ledger(home.folder / "ledger.db", tmp_path / "backup.db")
    add(home, make_reports(20, seed=7), cohort="second")
    copy_ledger(tmp_path / "backup.db", home.folder / "ledger.db")
    assert add(home, make_reports(20, seed=7).head(1), cohort="third").new_patients == 0
    study = make_study(data={"dataset": "pathology", "cohorts": ["second"]})
    assert len(registry.read_snapshot(home, study, 3).patients.grouping) == 20


def test_a_forged_witness_cannot_burn_budget(approved):
    home, proposal = approved
    head = Head(sequence=99, entry="0" * 64, restores=0, mu_squared=50, slack=0)
    forged = Reply.of(Answer(request="0" * 64, verdict="yes", head=head), Identity("a"))
    assert ask(home, Inquiry(proposal=proposal.digest, witness=forged))[0] == Refusal.MALFORMED
    assert home.budget().epsilon_spent == 0


def test_a_missing_ledger_blocks_releases_and_is_not_made_anew(approved):
    home, proposal = approved
    (home.folder / "ledger.db").rename(home.folder / "renamed.db")
    assert ask(home, round_of(proposal)) == (Refusal.FAULT, None)
    with pytest.raises(EpsiloError, match="is missing"):
        enrolment.establish(home.folder, "a", max_epsilon=8)


def test_nothing_is_approved_without_a_person_by_default(tmp_path):
    consortium = Consortium(tmp_path, "a", auto_approve=0)
    home, proposal = consortium.homes["a"], submit(consortium.hub, make_study(purpose="Coding"))
    assert propose(home, proposal) == "pending"
    assert ask(home, round_of(proposal)) == (Refusal.UNKNOWN_PLAN, None)
    review = studies.review(home, case := studies.find_named(home, "trial"))
    assert studies.summarise_records(home, case).patients == 30
    assert list(review.cohorts.values()) == [(0, pytest.approx(3, abs=1e-4))]
    studies.approve(home, case, by="the privacy officer")
    assert propose(home, proposal) == "yes"
    assert events(home, "approved")[0]["by"] == "the privacy officer"
    assert events(home, "proposed")[0]["purpose"] == "Coding"


def test_automatic_approval_keeps_to_its_limit(tmp_path):
    consortium = Consortium(tmp_path, "a", auto_approve=2)
    assert propose(consortium.homes["a"], submit(consortium.hub, make_study())) == "pending"


def test_an_invented_member_is_never_approved_unasked(alone):
    consortium, home = alone
    members.admit(consortium.hub, Identity("invented").member)
    assert propose(home, submit(consortium.hub, make_study())) == "pending"
    with pytest.raises(EpsiloError, match="Not pinned: invented"):
        studies.approve(home, studies.find_named(home, "trial"))


def test_unpinning_takes_back_an_approval_that_has_not_begun(tmp_path):
    consortium = Consortium(tmp_path)
    home, proposal = consortium.homes["a"], submit(consortium.hub, make_study())
    assert propose(home, proposal) == "yes"
    home.trust([consortium.homes["b"].identity.member.fingerprint], remove=True)
    assert ask(home, round_of(proposal)) == (Refusal.UNKNOWN_PLAN, None)
    assert propose(home, proposal) == "pending"


def test_a_substituted_mask_key_is_refused(tmp_path):
    consortium = Consortium(tmp_path)
    forged = consortium.homes["b"].identity.member.model_copy(
        update={"mask_key": Identity("b").member.mask_key}
    )
    members.revoke(consortium.hub, "b")
    members.admit(consortium.hub, forged)
    assert propose(consortium.homes["a"], submit(consortium.hub, make_study())) == Refusal.ROSTER


def test_after_withdrawing_nothing_more_is_sent_and_the_charge_stays(approved):
    home, proposal = approved
    ask(home, round_of(proposal))
    assert studies.decline(home, studies.find_named(home, "trial")) == "withdrawn"
    for statistic in "patients", "labels":
        assert ask(home, round_of(proposal, statistic)) == (Refusal.WITHDRAWN, None)
    assert home.budget().epsilon_spent > 2.99


def test_a_cancelled_study_is_closed_at_its_registries(tmp_path):
    consortium = Consortium(tmp_path, "a", auto_approve=0)

    def cancel_once_pending(name, request, reply):
        if [case.state for case in studies.list_cases(consortium.homes["a"])] == ["pending"]:
            cancel(consortium.hub, "trial")
        return reply

    assert consortium.train(make_study(), meddle=cancel_once_pending).state == "cancelled"
    assert studies.find_named(consortium.homes["a"], "trial").state == "cancelled"


@pytest.mark.skipif(os.name != "posix", reason="Windows has no modes")
def test_keys_and_state_are_readable_by_their_owner_only(approved):
    home, proposal = approved
    ask(home, round_of(proposal))
    for folder in home.folder, home.folder.parent / "hub":
        for path in [folder, *folder.rglob("*")]:
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_a_newer_format_is_refused(alone):
    home = alone[1]
    home.database.run("PRAGMA user_version = 2")
    with pytest.raises(EpsiloError, match="Upgrade Epsilo"):
        RegistryHome(home.folder)

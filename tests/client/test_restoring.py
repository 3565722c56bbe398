"""A restore gives no budget back, even if the coordinator hides what it has seen."""

import shutil
import zipfile

import pytest

from epsilo.client import enrolment, witness
from epsilo.client.home import RegistryHome
from epsilo.client.quality_log import open_quality_log
from epsilo.client.removal import readmit_patient, remove_import, remove_patient
from epsilo.client.restoring import restore
from epsilo.client.store import latest_snapshot, read_snapshot
from epsilo.privacy.policy import Refusal
from epsilo.protocol.archive import back_up
from epsilo.protocol.messages import Proposal
from epsilo.server.submission import submit
from epsilo.study.errors import EpsiloError

from builders import make_reports, make_study
from federations import Consortium, add, ask, events, propose, round_of

THREE = pytest.approx(3, abs=1e-4)


class Story:
    """One registry with a limit of 4. `ask` and `propose` hide its last head, as a liar would."""

    def __init__(self, folder):
        self.consortium = Consortium(folder, "a", max_epsilon=4)
        self.home, self.new = self.consortium.homes["a"], folder / "new"
        self.backup, self.witness = folder / "a.zip", folder / "safe" / "a.witness"

    def approve(self, name="trial"):
        proposal = submit(self.consortium.hub, make_study(name=name))
        assert propose(self.home, proposal) == "yes"
        return proposal

    def spend(self):
        proposal = self.approve()
        assert ask(self.home, round_of(proposal))[0] == "yes"
        return proposal

    def offer(self, home):
        return propose(home, submit(self.consortium.hub, make_study(name="again")))


def patients(home):
    read = read_snapshot(home, make_study(), latest_snapshot(home))
    return set(read.patients.grouping.identifiers)


@pytest.fixture
def bare(tmp_path):
    return Story(tmp_path)


@pytest.fixture
def story(bare):
    witness.appoint(bare.home, bare.witness)
    return bare


def test_the_witness_brings_back_what_was_spent_after_the_backup(story):
    back_up(story.home, story.backup)
    proposal = story.spend()
    shutil.rmtree(story.home.folder)
    restored = restore(story.backup, story.new)
    home = restored.home
    assert restored.forgotten == home.budget().epsilon_spent == THREE
    assert story.offer(home) == Refusal.BUDGET
    add(home, make_reports(5, seed=8), cohort="later")
    assert home.budget().cohorts["later"] == THREE

    propose(home, proposal)  # the forgotten study, whose masks have been used
    assert ask(home, round_of(proposal)) == (Refusal.RESTORED, None)


def test_a_backup_that_forgot_nothing_costs_nothing_more(story):
    story.spend()
    back_up(story.home, story.backup)
    restored = restore(story.backup, story.new)
    add(restored.home, make_reports(5, seed=8), cohort="later")
    assert list(restored.home.budget().cohorts.values()) == [THREE, 0]


def test_restoring_twice_forgets_neither_life(story):
    story.home.set_policy(max_epsilon=8)
    back_up(story.home, story.backup)
    story.spend()
    story.home = restore(story.backup, story.new).home
    story.home.set_policy(auto_approve=8)
    assert ask(story.home, round_of(story.approve("second")))[0] == "yes"
    again = restore(story.backup, story.new.with_name("third")).home
    assert again.ledger.total() == story.home.ledger.total()
    assert again.budget().epsilon_spent > 4


def test_a_study_that_was_open_answers_no_round_again(story):
    proposal = story.spend()
    back_up(story.home, story.backup)
    assert ask(story.home, round_of(proposal, "labels"))[0] == "yes"
    restored = restore(story.backup, story.new)
    assert (restored.withdrawn, restored.home.policy.auto_approve) == (["trial"], 0)
    assert ask(restored.home, round_of(proposal, "labels")) == (Refusal.RESTORED, None)


def test_the_home_that_was_replaced_releases_no_more(story):
    proposal = story.spend()
    back_up(story.home, story.backup)
    restore(story.backup, story.new)
    assert ask(story.home, round_of(proposal, "labels")) == (Refusal.FAULT, None)


def test_with_no_witness_a_restore_is_refused_until_the_spend_is_stated(bare):
    back_up(bare.home, bare.backup)
    with pytest.raises(EpsiloError, match=r"a had no witness\. .* --spent 0"):
        restore(bare.backup, bare.new)
    assert not list(bare.new.iterdir())
    with pytest.raises(EpsiloError, match="greater than or equal to 0"):
        restore(bare.backup, bare.new, spent=[-1])
    home = restore(bare.backup, bare.new, spent=[3] * 5, by="the officer").home
    assert home.budget().epsilon_spent == pytest.approx(7.7, abs=0.05)
    (logged,) = events(home, "restored")
    assert (logged["stated"], logged["by"]) == ([3] * 5, "the officer")


@pytest.mark.parametrize("stated", [0, 3])
def test_an_honest_coordinator_corrects_a_statement_and_charges_nothing_twice(bare, stated):
    back_up(bare.home, bare.backup)
    bare.consortium.train(make_study())
    bare.consortium.homes["a"] = restore(bare.backup, bare.new, spent=[stated]).home
    assert bare.consortium.train(make_study(name="again")).state == "failed"
    assert bare.consortium.spent() == [THREE]


def test_a_statement_cannot_undercut_the_witness(story):
    back_up(story.home, story.backup)
    story.spend()
    assert restore(story.backup, story.new, spent=[0]).forgotten == THREE


def test_a_witness_that_is_missing_altered_or_foreign_is_not_believed(story, tmp_path):
    back_up(story.home, story.backup)
    story.spend()
    moved = story.witness.rename(tmp_path / "moved")
    with pytest.raises(EpsiloError, match=r"a\.witness: The witness cannot be read"):
        restore(story.backup, story.new)
    witness.write(story.consortium.add_registry("b"), story.witness)
    with pytest.raises(EpsiloError, match="another registry's"):
        restore(story.backup, story.new)
    story.witness.write_text(moved.read_text().replace('mu_squared\\":0.', 'mu_squared\\":0.0'))
    with pytest.raises(EpsiloError, match="was altered"):
        restore(story.backup, story.new)
    with pytest.raises(EpsiloError, match="only one can be the latest"):
        restore(story.backup, story.new, witness_at=moved)
    story.witness.unlink()
    restored = restore(story.backup, story.new, witness_at=moved)
    assert (restored.forgotten, witness.location(restored.home)) == (THREE, moved)


def test_nothing_is_released_while_the_witness_is_away(story, tmp_path):
    proposal = story.approve()
    away = story.witness.parent.rename(tmp_path / "unmounted")
    assert ask(story.home, round_of(proposal)) == (Refusal.FAULT, None)
    away.rename(story.witness.parent)
    assert ask(story.home, round_of(proposal))[0] == "yes"


def test_a_home_copied_back_by_hand_is_noticed_without_the_coordinator(story):
    shutil.copytree(story.home.folder, story.new)
    story.spend()
    old = story.home = RegistryHome(story.new)
    with pytest.raises(EpsiloError, match="is an old copy"), old.occupied():
        pass
    for elsewhere in None, story.witness.with_name("fresh"):
        with pytest.raises(EpsiloError, match="is an old copy"):
            witness.appoint(old, elsewhere)
    assert ask(old, round_of(story.approve("other"))) == (Refusal.FAULT, None)
    assert restore(None, story.new).forgotten == THREE
    with old.occupied():
        assert story.offer(old) == Refusal.BUDGET


def test_a_backup_unpacked_by_hand_is_no_home_until_it_is_settled(story):
    back_up(story.home, story.backup)
    story.spend()
    zipfile.ZipFile(story.backup).extractall(story.new)
    with pytest.raises(EpsiloError, match="unpacked from a backup by hand"):
        RegistryHome(story.new)
    assert restore(None, story.new).home.budget().epsilon_spent == THREE


def test_a_home_in_service_is_not_restored_over(story):
    back_up(story.home, story.backup)
    with pytest.raises(EpsiloError, match="already in use"):
        restore(story.backup, story.home.folder)
    with story.home.occupied(), pytest.raises(EpsiloError, match="Another process"):
        restore(None, story.home.folder)


def test_a_witness_that_has_moved_leaves_no_stale_one_and_replaces_no_other_file(story, tmp_path):
    (other := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(EpsiloError, match="Move it away first"):
        witness.appoint(story.home, other)
    with pytest.raises(EpsiloError, match="would go back with the home"):
        witness.appoint(story.home, story.home.folder / "witness")
    witness.appoint(story.home, tmp_path / "elsewhere")
    assert (other.read_text(), story.witness.exists()) == ("mine", False)


def test_a_witness_that_is_only_away_is_not_left_behind_to_vouch_for_too_little(story, tmp_path):
    back_up(story.home, story.backup)
    story.witness.parent.rename(tmp_path / "unmounted")
    for place in tmp_path / "other.witness", story.witness:
        with pytest.raises(EpsiloError, match="--witness-lost"):
            witness.appoint(story.home, place)
    with pytest.raises(EpsiloError, match="--witness-lost"):
        restore(story.backup, story.new, spent=[0])
    assert restore(story.backup, story.new, spent=[0], witness_lost=True).witness is None


def test_a_copy_from_one_round_earlier_does_not_answer_that_round_again(story):
    proposal = story.spend()
    shutil.copytree(story.home.folder, story.new)
    assert ask(story.home, round_of(proposal, "labels"))[0] == "yes"
    assert ask(RegistryHome(story.new), round_of(proposal, "labels")) == (Refusal.FAULT, None)


@pytest.mark.parametrize("witnessed", [False, True])
def test_a_study_that_a_backup_forgot_cannot_be_proposed_again(bare, witnessed):
    if witnessed:
        witness.appoint(bare.home, bare.witness)
    back_up(bare.home, bare.backup)
    proposal = bare.spend()
    home = restore(bare.backup, bare.new, spent=[0]).home
    assert propose(home, proposal) == Refusal.RESTORED


def test_a_study_does_not_begin_before_the_time_that_it_states(bare):
    fields = dict(submit(bare.consortium.hub, make_study()))
    later = Proposal(**{key: fields[key] for key in Proposal.model_fields} | {"created": 1e10})
    assert propose(bare.home, later) == "pending"
    assert ask(bare.home, round_of(later)) == (Refusal.UNKNOWN_PLAN, None)


def test_a_backup_cannot_name_files_outside_the_home(bare, tmp_path):
    bare.approve()
    (victim := tmp_path / "victim").write_text("kept")
    bare.home.database.run("UPDATE studies SET digest = ?", str(victim))
    back_up(bare.home, bare.backup)
    with pytest.raises(EpsiloError, match="altered"):
        restore(bare.backup, bare.new, spent=[0])
    assert victim.read_text() == "kept"


def test_a_new_home_has_a_witness_unless_its_operator_wants_none(tmp_path, monkeypatch):
    monkeypatch.delenv(witness.FOLDER)
    monkeypatch.setattr(witness, "user_state_path", lambda *names, **options: tmp_path / "state")
    home = enrolment.establish(tmp_path / "a", "a", max_epsilon=8)
    assert [witness.check(home)] == list((tmp_path / "state").glob("*.witness"))
    witness.appoint(home, None)
    assert witness.location(enrolment.establish(home.folder, "a")) is None


def test_a_restore_undoes_no_removal_pin_or_change_of_policy(story):
    gone, back = sorted(before := patients(story.home))[:2]
    remove_patient(story.home, back)
    assert readmit_patient(story.home, back)
    add(story.home, make_reports(30, seed=1))
    add(story.home, make_reports(5, seed=8))
    story.home.trust(["a" * 64])
    back_up(story.home, story.backup)
    story.home.trust(["a" * 64], remove=True)
    story.home.set_policy(max_epsilon=2)
    remove_patient(story.home, gone)
    remove_import(story.home, 3)
    assert gone not in story.witness.read_text()
    home = restore(story.backup, story.new).home
    assert patients(home) == before - {gone}
    assert (home.policy.max_epsilon, "a" * 64 in home.pins) == (2, False)


def test_a_home_that_goes_back_to_before_a_removal_is_noticed(story):
    gone = min(before := patients(story.home))
    shutil.copytree(story.home.folder, story.new)
    remove_patient(story.home, gone)
    with pytest.raises(EpsiloError, match="old copy"):
        add(RegistryHome(story.new), make_reports(30, seed=1))
    assert patients(restore(None, story.new).home) == before - {gone}


def test_repeating_a_lost_import_brings_back_no_removed_patient(story):
    before = patients(story.home)
    back_up(story.home, story.backup)
    add(story.home, later := make_reports(5, seed=8))
    remove_patient(story.home, gone := min(new := patients(story.home) - before))
    home = restore(story.backup, story.new).home
    assert add(home, later).left_out == 1
    assert patients(home) == before | new - {gone}
    assert readmit_patient(home, gone)
    assert [add(home, later).left_out for _ in range(2)] == [0, 0]


def test_the_removal_of_a_lost_import_spares_the_next_of_its_number(story, tmp_path):
    back_up(story.home, story.backup)
    ledger = shutil.copy(story.home.database.path, tmp_path)
    add(story.home, make_reports(5, seed=8))
    remove_import(story.home, 2)
    add(home := restore(story.backup, story.new).home, make_reports(5, seed=9))
    expected = patients(home)
    home.database.close()
    shutil.copy(ledger, home.database.path)
    assert patients(restore(None, story.new).home) == expected


def test_a_study_that_was_forgotten_stays_so_after_a_second_restore(story, tmp_path):
    story.home.set_policy(max_epsilon=8)
    back_up(story.home, story.backup)
    proposal = story.spend()
    story.witness.unlink()
    home = restore(story.backup, story.new, spent=[3], witness_lost=True).home
    witness.appoint(home, story.witness)
    home = restore(story.backup, tmp_path / "newer").home
    propose(home, proposal)
    assert ask(home, round_of(proposal)) == (Refusal.RESTORED, None)


def test_a_witness_that_is_older_than_the_backup_is_not_believed(story):
    early = story.witness.read_bytes()
    story.spend()
    back_up(story.home, story.backup)
    story.witness.write_bytes(early)
    with pytest.raises(EpsiloError, match="This witness is an old copy"):
        restore(story.backup, story.new)


def test_a_forgotten_study_that_read_no_cohort_does_not_use_its_masks_again(story):
    back_up(story.home, story.backup)
    study = make_study(data={"dataset": "pathology", "cohorts": ["later"]})
    propose(story.home, proposal := submit(story.consortium.hub, study))
    assert ask(story.home, round_of(proposal))[0] == "yes"
    assert propose(restore(story.backup, story.new).home, proposal) == Refusal.RESTORED


def test_a_backup_holds_the_verdicts_of_a_database_that_is_in_use(story):
    (log := open_quality_log(story.home)).append("promoted", model="a")
    back_up(story.home, story.backup)
    assert open_quality_log(restore(story.backup, story.new).home).verify() == log.verify()

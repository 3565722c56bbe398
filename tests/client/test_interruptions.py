"""Removals and charges outlast mistakes that are undone, commands that overlap, and kills."""

import shutil
import threading
from pathlib import Path

import polars as pl
import pytest

from epsilo.client import enrolment, removal, restoring, store, witness
from epsilo.client.home import RegistryHome
from epsilo.client.removal import remove_import, remove_patient
from epsilo.client.restoring import restore
from epsilo.privacy.charges import Charge
from epsilo.protocol import archive
from epsilo.records import drafts
from epsilo.records.sources import Source
from epsilo.server.submission import submit
from epsilo.study.errors import EpsiloError

from builders import make_study
from federations import Consortium, add, ask, propose, round_of


def table(*patients, **columns):
    return pl.DataFrame({"patient_id": patients, "text": "words", "site": "C50"} | columns)


def held(home, **data):
    study = make_study(
        tasks={"site": {"codes": "icd-o-3-site"}}, data={"dataset": "pathology"} | data
    )
    read = store.read_snapshot(home, study, store.latest_snapshot(home))
    return set(read.patients.grouping.identifiers)


@pytest.fixture
def home(tmp_path):
    """It holds two patients, and has a witness and a backup."""
    home = enrolment.establish(tmp_path / "home", "a", max_epsilon=4)
    witness.appoint(home, tmp_path / "safe" / "witness")
    add(home, table("417", "q", mrn=["m1", "m2"]), cohort="first")
    archive.back_up(home, tmp_path / "backup.zip")
    return home


def restored(home):
    return restore(home.folder.parent / "backup.zip", home.folder.parent / "new").home


def test_a_ledger_that_goes_back_over_an_undone_import_keeps_each_cohort(home, tmp_path):
    old = shutil.copy(home.database.path, tmp_path / "old.db")
    remove_import(home, 1)
    add(home, later := table("00417", "q"), cohort="second")
    home.database.close()
    shutil.copy(old, home.database.path)
    add(home := restore(None, home.folder).home, later, cohort="second")
    assert (held(home, cohorts=["first"]), held(home, cohorts=["second"])) == (
        {"00417", "q"},
        set(),
    )


def test_a_restore_undoes_a_mistaken_import_again(home):
    remove_import(home, 1)
    assert add(restored(home), table("x", mrn=["00417"]), patient="mrn").records == 1


@pytest.mark.parametrize("mistake", [True, False])
def test_a_study_fixes_the_identifier_only_of_an_import_that_it_could_read(tmp_path, mistake):
    consortium = Consortium(tmp_path, "a")
    home, both = consortium.homes["a"], table("7", mrn=["m1"])
    if mistake:
        remove_import(home, 1)
        add(home, both.with_columns(subsite=None, histology=None, laterality=None), patient="mrn")
    assert propose(home, proposal := submit(consortium.hub, make_study())) == "yes"
    assert ask(home, round_of(proposal))[0] == "yes"
    remove_import(home, 1 + mistake)
    with pytest.raises(EpsiloError, match="would count as new people"):
        add(home, both, patient="patient_id" if mistake else "mrn")


def test_no_patient_is_spelled_anew_after_a_study(home):
    home.ledger.reserve("a study", ["first"], Charge(0.1))
    remove_import(home, 1)
    with pytest.raises(EpsiloError, match="leading zeros"):
        add(home, table("00417"))


def test_a_restore_lets_no_patient_be_spelled_anew_after_a_study_that_it_forgot(tmp_path):
    consortium = Consortium(tmp_path, "a")
    witness.appoint(home := consortium.homes["a"], tmp_path / "safe" / "witness")
    add(home, table("417"))
    archive.back_up(home, tmp_path / "backup.zip")
    assert propose(home, proposal := submit(consortium.hub, make_study())) == "yes"
    assert ask(home, round_of(proposal))[0] == "yes"
    for number in 1, 2:
        remove_import(home, number)
    with pytest.raises(EpsiloError, match="leading zeros"):
        add(restore(tmp_path / "backup.zip", tmp_path / "new").home, table("00417"))


@pytest.mark.parametrize("undone_by", ["patient_id", "chart"])
def test_an_undone_import_still_shows_that_two_columns_differ(home, undone_by):
    remove_import(home, 1)
    add(home, table("a", chart=["c1"]), patient=undone_by)
    remove_import(home, 2)
    add(home, table("a"))
    with pytest.raises(EpsiloError, match="Import 2 had 'chart' too"):
        add(home, table("c1").rename({"patient_id": "chart"}), patient="chart")


@pytest.mark.parametrize("hidden", ["chart", "patient_id"])
def test_a_mapping_hides_no_column_of_patients(home, tmp_path, hidden):
    (mapping := tmp_path / "mapping.toml").write_text(f"columns.number = '{hidden}'")
    table("a", chart=["c1"]).write_csv(both := tmp_path / "both.csv")
    files = Source.of(both, mapping=mapping)
    if hidden == "chart":
        store.add_records(home, files, dataset="other")
        table("c1").rename({"patient_id": "chart"}).write_csv(files := both)
    with pytest.raises(EpsiloError, match="would count as new people"):
        store.add_records(home, files, dataset="pathology", patient="chart")


def test_no_other_home_writes_to_a_witness_while_it_moves(home, tmp_path, monkeypatch):
    copy = RegistryHome(shutil.copytree(home.folder, tmp_path / "copy"))

    def interfere_then_write(*arguments):
        monkeypatch.undo()
        monkeypatch.setattr(witness, "_PATIENCE", 0)
        with pytest.raises(EpsiloError, match="cannot be updated"):
            witness.update(copy)
        witness.write(*arguments)

    monkeypatch.setattr(witness, "write", interfere_then_write)
    witness.appoint(home, tmp_path / "moved" / "witness")
    assert witness.check(home) == tmp_path / "moved" / "witness"


def test_a_move_that_is_killed_leaves_no_stale_witness(home, tmp_path, monkeypatch):
    former, unlink = witness.location(home), Path.unlink

    def die(path, **options):
        if path == former:
            raise KeyboardInterrupt
        unlink(path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Path, "unlink", die)
        witness.appoint(home, tmp_path / "moved" / "witness")
    witness.appoint(home, tmp_path / "moved" / "witness")
    assert not former.exists()


def test_a_removal_that_the_witness_missed_reaches_it_at_the_next_start(home, tmp_path, caplog):
    away = (tmp_path / "safe").rename(tmp_path / "away")
    remove_patient(home, "q")
    assert "a restore would undo this" in caplog.text
    away.rename(tmp_path / "safe")
    with home.occupied():
        assert held(restored(home)) == {"417"}


def test_a_removal_at_the_old_home_during_a_restore_holds(home, monkeypatch):
    def unpack_then_remove(*arguments, unpack=archive.restore):
        new = unpack(*arguments)
        remove_patient(home, "q")
        return new

    monkeypatch.setattr(archive, "restore", unpack_then_remove)
    assert held(restored(home)) == {"417"}


def test_the_old_home_cannot_slip_in_between_a_restores_reading_and_writing(home, monkeypatch):
    def interfere_then_write(*arguments):
        monkeypatch.undo()
        monkeypatch.setattr(witness, "_PATIENCE", 0)
        with pytest.raises(EpsiloError, match="cannot be updated"):
            witness.update(home)
        witness.write(*arguments)

    monkeypatch.setattr(restoring.witness, "write", interfere_then_write)
    restored(home)
    with pytest.raises(EpsiloError, match="old copy"):
        witness.update(home)


def test_an_import_that_starts_during_a_removal_leaves_the_patient_out(home, monkeypatch):
    swept, waiting = threading.Event(), threading.Event()
    remover = threading.Thread(target=lambda: remove_patient(RegistryHome(home.folder), "q"))

    def pause_then_note(*arguments, note=removal._note):
        swept.set()
        assert waiting.wait(20)
        note(*arguments)

    def start_removing(parent):
        remover.start()
        assert swept.wait(20)
        home.database._connection.set_trace_callback(lambda sql: "BEGIN" in sql and waiting.set())
        return drafts.scratch_folder(parent)

    monkeypatch.setattr(removal, "_note", pause_then_note)
    monkeypatch.setattr(store, "scratch_folder", start_removing)
    assert add(home, table("q")).left_out == 1
    remover.join()
    assert held(home) == {"417"}


def test_a_restore_deletes_the_records_that_a_killed_one_left(home, tmp_path):
    with drafts.scratch_folder(tmp_path / "new") as staged:
        pass
    shutil.copytree(home.folder / "records", staged / "records")
    (kept := tmp_path / "new" / ".snapshot").mkdir()
    restored(home)
    assert (staged.exists(), kept.exists()) == (False, True)

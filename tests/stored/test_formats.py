"""What an earlier Epsilo stored opens with this one. `make.py` says how each folder was made."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import polars as pl
import pytest

from epsilo.client import restoring, studies
from epsilo.client.removal import remove_patient
from epsilo.client.store import add_records
from epsilo.console.accounts import set_password
from epsilo.protocol.archive import back_up
from epsilo.protocol.certificates import Credentials, load_certificate
from epsilo.protocol.home import ACCOUNTS
from epsilo.protocol.identity import Identity, Member
from epsilo.server import restoring as coordinator_restoring
from epsilo.server.home import CoordinatorHome
from epsilo.server.journal import DurableJournal
from epsilo.server.members import invite
from epsilo.server.studies import find_named
from epsilo.study.errors import EpsiloError

from .readings import READINGS, REMOVED, coordinator, utah

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))
assert FOLDERS, "The stored folders are missing."
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def recorded(request, tmp_path, monkeypatch):
    """Enters a copy of a stored folder, and gives what was recorded of it.

    Each home gets a fresh secret but keeps its public card, so that what it once signed is checked
    against the real key. What it signs from now on would fail that check.
    """
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path, dirs_exist_ok=True))
    recorded = json.loads(Path("recorded.json").read_bytes())

    def stand_in(name, secret):
        identity = Identity(name)
        identity.member = Member(**recorded["cards"][name])
        return identity

    monkeypatch.setattr("epsilo.protocol.home.Identity", stand_in)
    return recorded


def like(old):
    """Return what equals a recorded value, but for rounding."""
    match old:
        case dict():
            return {key: like(own) for key, own in old.items()}
        case list():
            return list(map(like, old))
        case float():
            return pytest.approx(old, rel=1e-4, abs=1e-12)
    return old


def trim(new, old):
    """Drop the keys that have been added since."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: trim(own, old[key]) for key, own in new.items() if key in old}
    return new


def check(recorded, *names):
    for name in names:
        assert trim(READINGS[name](), recorded[name]) == like(recorded[name])


@pytest.mark.parametrize("name", READINGS)
def test_it_reads_as_it_did(recorded, name):
    if name not in recorded:
        pytest.skip("this format had none")
    check(recorded, name)


def test_a_stored_log_is_really_checked(recorded):
    utah().database.run("UPDATE log SET entry = replace(entry, 'ana', 'eve') WHERE sequence = 1")
    with pytest.raises(EpsiloError, match="altered"):
        check(recorded, "registry's log")


def test_the_removed_patient_stays_out(recorded):
    with pytest.raises(EpsiloError, match="No record"):
        remove_patient(utah(), REMOVED)
    assert remove_patient(utah(), recorded["records"]["2026"]["patients"].split()[0])


def test_a_new_import_is_read_with_the_stored_mapping(recorded):
    pl.read_csv("new.csv", infer_schema=False).rename({"text": "Report"}).write_csv("2028.csv")
    added = add_records(utah(), "2028.csv", dataset="pathology", cohort="2028")
    assert added.kept_mapping
    assert len(READINGS["records"]()["2028"]["patients"].split()) == added.patients > 0


def test_the_pending_study_can_go_on_at_both_sides(recorded):
    home, hub = utah(), coordinator()
    case = studies.find_named(home, "second")
    job = DurableJournal(hub, find_named(hub, "second").digest).job()
    assert job.proposal.digest == case.digest
    assert studies.review(home, case).cohorts == {"2027": (0, pytest.approx(6, rel=1e-3))}
    studies.approve(home, case)
    assert studies.find_named(home, "second").state == "approved"


def test_the_certificate_is_the_stored_authority_s(recorded):
    credentials = Credentials.model_validate_json(Path("utah/credentials.json").read_bytes())
    assert credentials.authority == coordinator().authority.certificate
    issuer = load_certificate(credentials.authority)
    load_certificate(credentials.certificate).verify_directly_issued_by(issuer)


def test_the_backups_are_restored(recorded):
    for home in "utah", "coordinator":
        shutil.rmtree(home)
    restored = restoring.restore("utah.zip", "utah")
    assert (restored.witness, restored.forgotten) == (Path("utah.witness"), 0)
    assert restored.withdrawn == ["second"]
    check(recorded, "budget", "pins", "records", "verdicts", "model in service")
    coordinator_restoring.restore("coordinator.zip", "coordinator")
    check(recorded, "members", "coordinator's studies", "coordinator's model")


def test_a_secret_gives_the_keys_that_it_always_gave():
    """No stored home can show this, and every real one depends on it."""
    identity = Identity("utah", bytes(32))
    keys = identity.member.signature, identity.split_key.hex(), identity.cohort_key.hex()
    assert [key[:16] for key in keys] == [
        "99227150e657e76b",
        "830298548510a1dd",
        "5e7852e11df5a15f",
    ]


def read_files(folder):
    """Return the bytes of every file, and of every file in an archive."""
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for path in folder.rglob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            files |= {path / name: archive.read(name) for name in archive.namelist()}
    return files


def find_secrets(folder):
    for path, content in read_files(folder).items():
        if path.name == "identity.key" and content:
            yield "identity"
        if b"PRIVATE KEY" in content or b"MIGHAgEAMBMG" in content:  # how a P-256 key starts
            yield f"key in {path.name}"
        if b"$argon2" in content or ACCOUNTS.encode() in content:
            yield "password"
        if path.parent.name == "noise" or path.suffix == ".invite":
            yield "noise or invitation"
        if path.name.endswith("-wal") or (path.suffix == ".db" and any(content[36:40])):
            yield "pages that are not in use"  # the header counts them


@each_format
def test_no_key_is_stored(folder):
    assert not list(find_secrets(folder))


def test_a_real_home_s_secrets_would_be_found(tmp_path):
    hub = CoordinatorHome.establish(tmp_path / "hub", "127.0.0.1:1")
    set_password(hub, "ana", "a few unrelated words")
    invite(hub, "utah", tmp_path / "utah.invite")
    back_up(hub, tmp_path / "alone/hub.zip")
    assert {"identity", "key in coordinator.db", "password"} <= {*find_secrets(tmp_path / "alone")}
    assert "key in utah.invite" in find_secrets(tmp_path)


@each_format
def test_it_is_small_and_names_no_machine_s_path(folder):
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 500_000
    absolute = re.compile(rb"""["'\s=]/(home|Users|root|tmp|var|work|private|mnt|srv)/""")
    assert not [path for path, content in read_files(folder).items() if absolute.search(content)]

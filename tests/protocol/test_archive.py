"""A backup holds all of a home, and one that is cut, foreign or hostile changes nothing."""

import json
import os
import random
import stat
import zipfile

import pytest

from epsilo.client.home import RegistryHome
from epsilo.protocol import archive
from epsilo.server.home import CoordinatorHome
from epsilo.study.errors import EpsiloError

from federations import Consortium

MANIFEST = "epsilo-backup.json"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = Consortium(tmp_path_factory.mktemp("archive"), "a", patients=5).homes["a"]
    for name in "models/année/weights", "models/cache", "cache/tokens", "records/.draft/piece":
        (path := home.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name, encoding="utf-8")
    return home


@pytest.fixture(scope="module")
def backup(home):
    with home.occupied():
        archive.back_up(home, path := home.folder.parent / "a.zip")
    return path


def restore(backup, folder, kind=RegistryHome):
    return archive.restore(kind, backup, folder, lambda home: None)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "ledger.db" not in path.name)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def refusal(backup, folder):
    def listed():  # SQLite's own files go whenever an earlier home is collected
        return {path for path in folder.parent.rglob("*") if ".db-" not in path.name} - {folder}

    before = listed()
    with pytest.raises(EpsiloError) as error:
        restore(backup, folder)
    assert listed() == before
    assert str(error.value).startswith(str(backup))
    return str(error.value)


def rewrite(backup, out, files=(), compression=zipfile.ZIP_STORED, **keys):
    """Copy a backup, with these files added or replaced, and these keys in its manifest."""
    with zipfile.ZipFile(backup) as old, zipfile.ZipFile(out, "w", compression) as new:
        held = {name: old.read(name) for name in old.namelist()} | dict(files)
        manifest = json.loads(held.pop(MANIFEST)) | {"files": list(held)} | keys
        for name, content in (held | {MANIFEST: json.dumps(manifest)}).items():
            if content is not None:
                new.writestr(name, content)
    return out


def test_all_but_caches_and_drafts_comes_back(home, backup, tmp_path):
    restored = restore(backup, tmp_path / "new")
    left_out = {"cache/tokens", "records/.draft/piece", "service.lock"}
    assert contents(restored.folder) == {
        name: content for name, content in contents(home.folder).items() if name not in left_out
    }
    assert restored.log.verify() == home.log.verify()[:-1]
    assert restored.cohorts() == home.cohorts()


@pytest.mark.skipif(os.name != "posix", reason="Windows has no modes")
def test_the_backup_and_the_restored_home_are_private(backup, tmp_path):
    folder = restore(backup, tmp_path / "new").folder
    for path in backup, folder, *folder.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_a_backup_replaces_nothing_and_stays_out_of_its_home(home, backup):
    with pytest.raises(EpsiloError, match="already exists"):
        archive.back_up(home, backup)
    with pytest.raises(EpsiloError, match="lost with the home"):
        archive.back_up(home, home.folder / "a.zip")


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_cut_backup_is_refused(backup, tmp_path, share):
    whole = backup.read_bytes()
    (cut := tmp_path / "cut.zip").write_bytes(whole[: int(share * len(whole))])
    assert "Not a whole backup: its list of contents" in refusal(cut, tmp_path / "new")


def test_a_changed_byte_is_refused_or_changes_nothing(backup, tmp_path):
    whole, expected = backup.read_bytes(), contents(restore(backup, tmp_path / "whole").folder)
    (path := tmp_path / "bad.zip").write_bytes(whole[:5000] + b"\xff" + whole[5001:])
    assert "ledger.db is damaged" in refusal(path, tmp_path / "new")
    for place in random.Random(0).sample(range(len(whole) - 700, len(whole)), 25):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x88]) + whole[place + 1 :])
        try:
            outcome = contents(restore(path, tmp_path / str(place)).folder)
        except EpsiloError as error:
            outcome = str(error).partition(": ")[0]
        assert outcome in (expected, str(path))


@pytest.mark.parametrize("name", ["../out", "{}/out", "a/../../out", "..\\out", "C:out", "a//b"])
def test_no_name_leads_out_of_the_home(backup, tmp_path, name):
    hostile = rewrite(backup, tmp_path / "hostile.zip", {name.format(tmp_path): b"x"})
    assert "is not a file of a home" in refusal(hostile, tmp_path / "new")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2, "later": 1}, "Its format is 2, not 1. Upgrade Epsilo"),
        ({"files": {"records/1/about.json": None}}, "records/1/about.json is damaged or missing"),
        ({"files": {"ledger.db": b"not a database" * 99}}, "ledger.db: file is not a database"),
        ({"files": {"identity.key": b"x" * 32}}, "belongs with another identity.key"),
        ({"files": {"zeros": bytes(10**7)}, "compression": zipfile.ZIP_DEFLATED}, "compressed"),
    ],
)
def test_a_backup_that_cannot_be_used_says_why(backup, tmp_path, change, message):
    assert message in refusal(rewrite(backup, tmp_path / "bad.zip", **change), tmp_path / "new")


def test_other_files_are_not_taken_for_backups(backup, tmp_path):
    with zipfile.ZipFile(other := tmp_path / "other.zip", "w") as unrelated:
        unrelated.writestr("notes.txt", "notes")
    assert f"{MANIFEST} is damaged or missing" in refusal(other, tmp_path / "new")
    assert "No such file" in refusal(tmp_path / "absent.zip", tmp_path / "new")
    with pytest.raises(EpsiloError, match="Use `epsilo registry restore`"):
        restore(backup, tmp_path / "new", CoordinatorHome)

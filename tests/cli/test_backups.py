"""The commands that look after a home."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from epsilo.console.accounts import list_accounts
from epsilo.server.home import CoordinatorHome


def test_a_registry_is_backed_up_examined_and_restored(epsilo):
    epsilo("registry init utah --home utah --max-epsilon 8")
    assert "will ask what was spent" in epsilo("registry backup --home utah --out bare.zip")
    assert "--spent 0" in epsilo("registry restore bare.zip --home stated", status=2)
    assert "by your word" in epsilo("registry restore bare.zip --home stated --spent 2 --spent 1")
    assert 2 < json.loads(epsilo("registry budget --home stated --json"))["epsilon_spent"] < 3

    assert "or --off" in epsilo("registry witness --home utah", status=2)
    epsilo("registry witness safe/utah.witness --home utah")
    epsilo("registry backup --home utah --out utah.zip")
    restored = epsilo("registry restore utah.zip --home new")
    assert epsilo("registry fingerprint --home utah") in restored
    assert "by the witness" in restored
    findings = json.loads(epsilo("registry doctor --home utah --json", status=1))
    assert "old copy" in next(own["text"] for own in findings if own["check"] == "ledger")
    assert "Ask the coordinator for a new invitation" in epsilo(
        "registry doctor --home new", status=1
    )


def test_the_coordinator_is_backed_up_and_restored(epsilo):
    epsilo("coordinator init --home hub --address localhost:8443")
    epsilo("coordinator password ana --home hub", typed="a few unrelated words\n")
    epsilo("coordinator backup --home hub --out hub.zip")
    assert "coordinator restore" in epsilo("registry restore hub.zip --home new", status=2)
    assert "localhost:8443" in epsilo("coordinator restore hub.zip --home new")
    assert "restored" in epsilo("coordinator log --home new")
    assert [list(list_accounts(CoordinatorHome(home))) for home in ("hub", "new")] == [["ana"], []]


@pytest.mark.skipif(not shutil.which("setpriv"), reason="it needs Linux's file modes")
@pytest.mark.parametrize(
    ("closed", "command"),
    [
        ("utah", "doctor"),
        ("utah/notes", "backup --out utah.zip"),
        ("safe", "witness safe/utah.witness"),
        ("utah.invite", "join utah.invite"),
    ],
)
def test_what_another_user_owns_is_named(epsilo, tmp_path, closed, command):
    epsilo("registry init utah --home utah --max-epsilon 8")
    (tmp_path / "safe").mkdir()
    (tmp_path / closed).touch()
    (tmp_path / closed).chmod(0)
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    words = f"-m epsilo.cli registry {command} --home utah".split()
    run = subprocess.run([*powerless, sys.executable, *words], capture_output=True, text=True)
    (tmp_path / closed).chmod(0o700)
    assert (run.returncode, closed in run.stderr) == (2, True), run.stderr

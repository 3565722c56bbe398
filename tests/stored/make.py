"""Makes what users store, as today's code stores it, from generated reports and with no keys.

Run `python tests/stored/make.py tests/stored/format-N` for each new format, and keep the old ones.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import chdir, closing
from pathlib import Path
from unittest.mock import patch

from readings import READINGS, REMOVED

from epsilo.client import studies
from epsilo.simulation.loopback import LoopbackFederation
from epsilo.simulation.synthetic import generate_reports

KEPT = """coordinator coordinator.zip utah utah.zip utah.witness model sweep
study.toml codes.csv new.csv"""
LEFT_OUT = "*-wal", "*-shm", "*-journal", "*.lock", "report.html", "figures", "tables"
STUDY = """\
name = "first"
data = { dataset = "pathology", cohorts = [2026] }
tasks.site = { codes = "icd-o-3-site", descriptions = "codes.csv" }
tasks.laterality.codes = "naaccr-laterality"
model.words = 30
training = { rounds = 3, held_back = 0.3 }
privacy = { epsilon = 6, delta = 1e-5 }
abstention = { accuracy = 0.5, confidence = 0.8 }
"""


def epsilo(command):
    subprocess.run([sys.executable, "-m", "epsilo.cli", *command.split()], check=True)


def federate():
    """Do what a registry and its coordinator might do in their first two years."""
    Path("study.toml").write_text(STUDY)
    Path("codes.csv").write_text("code,label\nC50,Breast\nC34,Lung\nC61,Prostate\nC18,Colon\n")
    Path("second.toml").write_text(STUDY.replace("first", "second").replace("2026", "2027"))
    Path("ours.toml").write_text('columns.text = "Report"\nrecode.site = { "C14.1" = "C13.9" }')
    generate_reports(20).rename({"text": "Report"}).write_csv("2026.csv")
    generate_reports(5, seed=1).rename({"text": "Report"}).write_csv("2027.csv")
    generate_reports(1500, seed=2).write_csv("iowa.csv")
    generate_reports(6, seed=3).unique("patient_id", maintain_order=True).write_csv("new.csv")

    with LoopbackFederation(Path()) as federation:
        # The witness's path goes into the signed log, so it must stay relative.
        with patch.object(Path, "resolve", lambda path: path):
            utah, _ = federation.enrol("utah"), federation.enrol("iowa")
        add = "registry add --dataset pathology"
        epsilo(f"{add} iowa.csv --home iowa --cohort 2026")
        epsilo(f"{add} 2026.csv --home utah --cohort 2026 --mapping ours.toml")
        epsilo(f"{add} 2027.csv --home utah --cohort 2027")
        epsilo("coordinator submit study.toml --home coordinator")
        federation.approve("first")
        epsilo("coordinator wait first --home coordinator --out model --timeout 300")
        while studies.find_named(utah, "first").is_open:
            federation.check()
            time.sleep(0.1)
        epsilo(f"registry remove {REMOVED} --home utah")
        epsilo("registry promote first --home utah")
        epsilo("coordinator submit second.toml --home coordinator")
        studies.find_named(utah, "second", wait=300)
    epsilo("registry backup --home utah --out utah.zip")
    epsilo("coordinator backup --home coordinator --out coordinator.zip")
    epsilo("simulate study.toml --train new.csv --test new.csv --registries 2 --no-baselines")
    return {home["name"]: home.identity.member.model_dump() for home in (utah, federation.hub)}


def remove_keys(home):
    (home / "identity.key").write_bytes(b"")
    for path in home.glob("credentials.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"key": ""}))
    for path in home.glob("*.db"):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            if path.name == "coordinator.db":
                database.execute("UPDATE settings SET value = '' WHERE key = 'authority key'")
            database.execute("PRAGMA page_size = 512")  # a third of the size
            database.execute("VACUUM INTO 'fresh.db'")  # a free page could still hold a key
        Path("fresh.db").replace(path)


def remove_keys_from_backup(path):
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        archive.extractall(unpacked := path.with_suffix(".unpacked"))
    remove_keys(unpacked)
    with zipfile.ZipFile(path, "w") as archive:
        for entry in entries:
            archive.writestr(entry, (unpacked / entry.filename).read_bytes())


def make(out):
    os.environ.update(LOGNAME="ana", EPSILO_CONSOLE="off", EPSILO_WITNESSES="off")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        cards = federate()
        # The homes are read while they have their keys, with nothing to stand in for them.
        recorded = {"cards": cards} | {name: read() for name, read in READINGS.items()}
        secrets = [path.read_bytes() for path in Path().glob("*/identity.key")]
        for name in "coordinator", "utah":
            remove_keys(Path(name))
            remove_keys_from_backup(Path(f"{name}.zip"))
        for path in Path("sweep/runs").iterdir():  # each names the host that ran it
            path.write_text(json.dumps(json.loads(path.read_text()) | {"worker": "host 1"}))
        out.mkdir()
        for name in KEPT.split():
            if Path(name).is_dir():
                shutil.copytree(name, out / name, ignore=shutil.ignore_patterns(*LEFT_OUT))
            else:
                shutil.copy(name, out)
    (out / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")
    stored = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert not any(own in stored or own.hex().encode() in stored for own in secrets)


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())

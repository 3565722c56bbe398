"""A folder with all that the docs take for granted, and a reader who types their commands in it."""

import io
import re
import runpy
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx

from epsilo.cli.main import main
from epsilo.client import service as registry_service
from epsilo.client import witness
from epsilo.client.enrolment import has_joined, join
from epsilo.client.home import RegistryHome
from epsilo.protocol.archive import back_up
from epsilo.server import members
from epsilo.server import service as coordinator_service
from epsilo.server.home import CoordinatorHome
from epsilo.server.studies import list_studies
from epsilo.server.submission import submit
from epsilo.simulation.loopback import free_address

from .manual import ROOT, parse
from builders import make_reports
from exports import hl7_message
from federations import Consortium, add, propose, until

PATIENTS = 60
STUDY = """\
name = "tcga-coding"
data.dataset = "pathology"
tasks.site.codes = "icd-o-3-site"
model.words = 100
training = { rounds = 1, held_back = 0.3 }
privacy = { epsilon = 3, delta = 1e-5 }
"""
TEXTS = {
    "study.toml": STUDY,
    "gates.toml": "confidence = 0.95",
    "ours.toml": 'recode.site = { "C14.1" = "C13.9" }',
    "links.csv": "accession,patient_id,site\nS24-1001,417,C50.4\n",
    "editions.csv": "from,to\n8240/1,8240/3\n",
}
REPORTS = """reports.csv reports.parquet train.parquet test.parquet labelled.csv new-reports.csv
our-reports.csv last-quarter.csv this-quarter.csv exports/2027.csv"""
MODELS = "model", "old-model", "models/2027"
HOMES = {"coordinator": "hub", "registry": "utah"}

SERVICES = "epsilo coordinator serve", "epsilo registry run"
ANSWERS = {"approve": "y\n", "password": "a few unrelated words\n"}
OUTPUTS = "out", "explain", "file"
ADDRESSES = "address", "listen", "console", "proxy", "ray"


def furnish(folder):
    """Write the files that the docs name, and the homes of a federation with a finished study."""
    reports = make_reports(PATIENTS)
    reports = reports.with_columns(reports["patient_id"].replace(reports[0, 0], "0012345"))
    for name, text in TEXTS.items():
        (folder / name).write_text(text)
    (folder / "exports").mkdir()
    for name in REPORTS.split():
        (reports.write_csv if name.endswith("csv") else reports.write_parquet)(folder / name)
    (folder / "messages").mkdir()
    (folder / "messages/all.hl7").write_text(hl7_message("S24-1001", "Ductal carcinoma."))
    consortium = Consortium(folder, ["utah", "iowa"], patients=PATIENTS)
    add(consortium.homes["utah"], reports)
    finished = consortium.train(folder / "study.toml")
    for name in MODELS:
        shutil.copytree(folder / "hub/studies" / finished.digest / "model", folder / name)
    for home in consortium.homes.values():
        home.set_policy(auto_approve=0)
    for home in consortium.hub, *consortium.homes.values():
        home.database.close()
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("data"))


def remove(path):
    assert Path.cwd() in Path(path).resolve().parents, f"{path} is outside the test's folder."
    shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink(missing_ok=True)


class Reopened(Consortium):
    def __init__(self):
        self.hub = CoordinatorHome("hub")
        self.homes = {name: RegistryHome(name) for name in ("utah", "iowa")}


class Reader:
    """Follows the docs in the current folder. On leaving, it stops the services that it began."""

    def __init__(self, monkeypatch):
        self.patch, self.stopping = monkeypatch, threading.Event()
        self.threads, self.services = ThreadPoolExecutor(), {}
        for module, name in (coordinator_service, "serve"), (registry_service, "run"):
            stoppable = partial(getattr(module, name), stopping=self.stopping)
            monkeypatch.setattr(module, name, stoppable)
        monkeypatch.setattr("signal.signal", lambda *_: None)  # only the main thread may call it

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stopping.set()
        for service in self.services.values():
            assert service.result(60) == 0
        self.threads.shutdown()

    def follow(self, lines):
        """Each line must succeed, and write what it names."""
        lines = list(map(localise, lines))
        for line in lines:
            for path in list_outputs(line):  # a file that other pages take for granted
                remove(path)
        for line in lines:
            match shlex.split(line):
                case ["cd", folder]:
                    self.patch.chdir(folder)
                case ["export", *settings]:
                    for setting in settings:
                        self.patch.setenv(*setting.split("="))
                case ["python", script]:
                    runpy.run_path(script, run_name="__main__")
                case _:
                    self.run(line)

    def run(self, line):
        name, given = parse(line)
        for address in filter(None, map(given.get, ADDRESSES)):
            assert address.startswith("127.0.0.1:"), f"{line}: Put {address} on loopback."
        self.prepare(name.split()[1:], given)
        self.patch.setattr("sys.stdin", io.StringIO(ANSWERS.get(name.split()[-1], "")))
        if name in SERVICES:
            return self.start(name, line)
        assert call(line) == 0, line
        for path in list_outputs(line):
            assert Path(path).is_file() or any(Path(path).iterdir()), line

    def start(self, name, line):
        """Start a service in a thread, and wait until it says that it works."""
        self.patch.setenv("EPSILO_CONSOLE", console := free_address())
        service = self.services[name] = self.threads.submit(call, line)

        def is_working():
            assert not service.done(), f"{line}: It ended with status {service.result()}."
            with suppress(httpx.TransportError):
                return httpx.get(f"http://{console}/health", trust_env=False).is_success

        until(is_working)

    def prepare(self, command, given):
        """Do what the other parties, or the reader, would have done before this command."""
        match command:
            case [side, "init"]:
                remove(HOMES[side])
            case ["coordinator", "serve"]:
                CoordinatorHome("hub")["address"] = free_address()
            case ["coordinator", "cancel"] | ["registry", "approve" | "reject" | "withdraw"]:
                self.propose()
            case ["coordinator", "wait"]:
                self.finish()
            case ["registry", "join"]:
                members.revoke(CoordinatorHome("hub"), "utah")
                remove("utah")
                self.invite()
            case ["registry", "run" | "renew" | "doctor"]:
                self.invite()
                if not has_joined(RegistryHome("utah")):
                    join("utah.invite", "utah")
            case [side, "restore"]:
                self.lose(side, given["backup"])
            case ["registry", "rollback"]:
                self.run("epsilo registry promote model --force --home utah")
            case ["forecast"] if not Path("pilot").exists():
                least = "--epsilon 1,3,8,inf --share 1,0.5 --registries 2 --no-baselines"
                self.run(f"epsilo simulate study.toml --train train.parquet {least} --out pilot")

    def invite(self):
        if SERVICES[0] not in self.services:
            self.run("epsilo coordinator serve --home hub")
            members.invite(CoordinatorHome("hub"), "utah", "utah.invite")

    def propose(self):
        if not (utah := RegistryHome("utah")).cohorts():  # it has only just joined
            add(utah, make_reports(PATIENTS))
        propose(utah, submit(CoordinatorHome("hub"), "study.toml"))

    def finish(self):
        if (latest := list_studies(CoordinatorHome("hub"))[-1]).state != "finished":
            consortium = Reopened()
            for home in consortium.homes.values():
                home.set_policy(auto_approve=8)
            consortium.conduct(latest)

    def lose(self, side, backup):
        home = RegistryHome("utah") if side == "registry" else CoordinatorHome("hub")
        if not Path(backup).exists():
            if side == "registry":
                witness.appoint(home, "utah.witness")
            back_up(home, backup)
        remove(home.folder)


def localise(line):
    """Make the only changes that a line gets."""
    line = re.sub(r"(?<=[ =])/(\S*/)?(?=\S)", "", line)  # of an absolute path, only its name
    line = re.sub(r"(?<= )[\w.-]+:\d+\b", lambda _: free_address(), line)
    peer = RegistryHome("iowa").identity.member
    return re.sub(r"FINGERPRINT\.*", peer.fingerprint, line)


def call(line):
    """Return a command's exit status."""
    try:
        main(shlex.split(line)[1:])
    except SystemExit as ending:
        return ending.code


def list_outputs(line):
    if not line.startswith("epsilo "):
        return []
    name, given = parse(line)
    keys = (*OUTPUTS, "study") if name == "epsilo synth" else OUTPUTS
    return [given[key] for key in keys if given.get(key)]

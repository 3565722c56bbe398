"""The operators' commands: in the order in which the guides give them, and with mistakes."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from epsilo.cli.homes import warn_if_idle
from epsilo.simulation.loopback import free_address

from builders import make_reports, make_study
from federations import Consortium, until

STUDY = """
name = "{name}"
purpose = "Coding \\u001b[2J sites"
data.dataset = "pathology"
tasks.site.codes = "icd-o-3-site"
training.rounds = 2
privacy = {{epsilon = {epsilon}, delta = 1e-5}}
"""


@contextmanager
def service(side, verb, home):
    """Run a service. Where there is strace, its network calls go to `HOME.trace`."""
    trace = f"strace -DD -f --seccomp-bpf -e trace=connect,sendto,sendmsg,sendmmsg -o {home}.trace"
    command = [sys.executable, "-m", "epsilo.cli", side, verb, "--home", home]
    process = subprocess.Popen((trace.split() if shutil.which("strace") else []) + command)
    try:
        yield
        process.terminate()
        assert process.wait(30) == 0
    finally:
        process.kill()


def test_from_invitations_to_a_model(epsilo, tmp_path, monkeypatch):
    def state(home):
        return json.loads(epsilo(f"registry studies --home {home} --json"))[-1]["state"]

    def submit(name, epsilon):
        (tmp_path / "study.toml").write_text(STUDY.format(name=name, epsilon=epsilon))
        epsilo("coordinator submit study.toml --home hub")

    address, names = free_address(), ("utah", "iowa")
    epsilo(f"coordinator init --home hub --address {address}")
    with ExitStack() as services:
        services.enter_context(service("coordinator", "serve", "hub"))
        for seed, name in enumerate(names):
            epsilo(f"coordinator invite {name} --home hub --out {name}.invite")
            join = f"registry join {name}.invite --home {name} --max-epsilon 4 --delta 1e-5"
            until(lambda join=join: "Joined" in epsilo(join, status=None))
            make_reports(30, seed).write_csv("reports.csv")
            assert "30 patients" in epsilo(f"registry add reports.csv --home {name} --dataset x")
            epsilo(f"registry add reports.csv --home {name} --dataset pathology --cohort 2026")
            services.enter_context(service("registry", "run", name))

        submit("first", 3)
        assert "Not pinned: iowa" in epsilo("registry approve first --home utah --yes", status=2)
        prints = " ".join(epsilo(f"registry fingerprint --home {name}") for name in names)
        for name in names:
            epsilo(f"registry trust {prints} --home {name}")
        review = epsilo("registry approve first --home utah", typed="n\n", status=1)
        assert all(word in review for word in ("iowa", "charges 3", "30 patients", "Coding"))
        assert "\x1b" not in review
        epsilo("registry approve first --home utah --by 'privacy office'", typed="y\n")
        until(lambda: "waiting for iowa\n" in epsilo("coordinator status --home hub"))
        epsilo("registry approve first --home iowa --yes")
        epsilo("coordinator wait first --home hub --out model --timeout 120")
        epsilo("predict model reports.csv --out coded.csv")

        submit("too-dear", 3)
        assert "past its limit" in epsilo("coordinator wait too-dear --home hub", status=2)
        submit("unwanted", 1)
        epsilo("registry reject unwanted --home iowa")
        assert "iowa refused" in epsilo("coordinator wait unwanted --home hub", status=2)
        submit("abandoned", 1)
        epsilo("registry approve abandoned --home utah --yes")
        epsilo("coordinator cancel abandoned --home hub")
        until(lambda: state("utah") == "cancelled")

    monkeypatch.setenv("EPSILO_HOME", "utah")
    budget = json.loads(epsilo("registry budget --json"))
    assert budget["epsilon_spent"] == pytest.approx(3, abs=1e-3)
    assert (budget["epsilon_limit"], budget["delta"]) == (4, 1e-5)
    assert "by: privacy office" in epsilo("registry log")
    assert "intact" in epsilo("coordinator log --home hub --verify")
    if shutil.which("strace"):
        for home, expected in ("hub", set()), ("utah", {address.split(":")[1]}):
            trace = (tmp_path / f"{home}.trace").read_text()
            assert set(re.findall(r"sin6?_port=htons\((\d+)\)", trace)) == expected
            assert set(re.findall(r'inet_(?:addr|pton)\([^"]*"(?:::ffff:)?(.*?)"', trace)) <= {
                "127.0.0.1"
            }


def test_a_wrong_import_is_named_listed_and_undone(epsilo, tmp_path):
    consortium = Consortium(tmp_path, "a")
    make_reports(5, seed=3).drop("site").write_csv("more.csv")
    epsilo("registry add more.csv --home a --dataset patholgy")
    for dataset, told in ("notes", "only 'patholgy', 'pathology'"), ("patholgy", "lacks 'site'"):
        consortium.train(make_study(data={"dataset": dataset}))
        assert told in epsilo("registry approve trial --home a --wait 0", status=2)
    assert "2       patholgy" in epsilo("registry imports --home a")
    assert "deleted" in epsilo("registry remove --import 2 --home a")
    assert "patholgy" not in epsilo("registry imports --home a")
    assert "No import has" in epsilo("registry remove --import 2 --home a", status=2)
    assert "a registry's home" in epsilo("coordinator status --home a", status=2)


def test_a_command_says_when_its_service_is_not_running(tmp_path, capsys):
    hub = Consortium(tmp_path, "a").hub
    with hub.locked():
        warn_if_idle(hub)
    assert not capsys.readouterr().err
    warn_if_idle(hub)
    assert "`epsilo coordinator serve` is not running" in capsys.readouterr().err


def test_a_home_made_for_the_wrong_invitation_takes_the_right_one(epsilo):
    assert "Give --max-epsilon" in epsilo("registry init utah --home iowa", status=2)
    epsilo("registry init utah --home iowa --max-epsilon 8")
    epsilo("registry init iowa --home iowa")
    assert "registry: iowa" in epsilo("registry log --home iowa")
    assert "has not joined yet" in epsilo("registry renew --home iowa", status=2)

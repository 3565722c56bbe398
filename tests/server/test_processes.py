"""Federations of real processes."""

import subprocess

import pytest

from epsilo.client.shelf import list_models
from epsilo.models.saved import load_model
from epsilo.server.studies import list_studies, wait
from epsilo.server.submission import submit
from epsilo.simulation.loopback import COORDINATOR, LoopbackFederation

from builders import make_reports, make_study
from fault_run import list_payloads, run_faults
from federations import add, events, until
from stock_flower import StockFederation

STUDY = """
name = "trial"
data.dataset = "pathology"
tasks.site.codes = "icd-o-3-site"
training.rounds = 1
privacy = {epsilon = 3, delta = 1e-5}
"""


@pytest.mark.long
def test_a_study_outlasts_kills_and_a_partition(tmp_path):
    killed, _ = run_faults(tmp_path, kills=5, seed=2, registries="ab")
    assert min(killed[COORDINATOR], killed["a"] + killed["b"]) > 0


@pytest.mark.isolated
@pytest.mark.long
def test_a_full_disk_stops_releases_and_loses_nothing(tmp_path):
    for name in COORDINATOR, "a":
        (tmp_path / name).mkdir()
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=30m", "none", tmp_path / name])
    with LoopbackFederation(tmp_path) as federation:
        (home := federation.enrol("a")).set_policy(auto_approve=8)
        add(home, make_reports(20))
        submit(federation.hub, make_study(training={"rounds": 300}))
        for name in "a", COORDINATOR:
            start = len(events(home, "released"))
            until(lambda start=start: len(events(home, "released")) > start + 5, 120)
            subprocess.call(["dd", "if=/dev/zero", f"of={tmp_path / name / 'filler'}", "bs=4k"])
            log = tmp_path / f"{name}.log"
            until(lambda log=log: "space" in log.read_text() or "is full" in log.read_text())
            assert list_studies(federation.hub)[0].state == "running"
            assert "Traceback" not in log.read_text()
            (tmp_path / name / "filler").unlink()
        wait(federation.hub, "trial", timeout=120)
    assert [len(shares) for shares in list_payloads(federation).values()] == [1] * 304
    assert 2.999 < home.budget().epsilon_spent <= 3


@pytest.mark.isolated
@pytest.mark.long
def test_the_same_apps_run_on_stock_flower_with_policy_and_ledger(tmp_path):
    (study := tmp_path / "study.toml").write_text(STUDY)
    with StockFederation(tmp_path) as federation:
        for name in "ab":
            add(federation.enrol(name), make_reports(20))
        federation.submit(study)
        LoopbackFederation.approve(federation, "trial")
        model = load_model(wait(federation.hub, "trial", timeout=500))
        until(lambda: all(map(list_models, federation.homes.values())), 200)
    assert model.provenance.registries.keys() == {"a", "b"}
    for home in federation.homes.values():
        assert 2.999 < home.budget().epsilon_spent <= 3
        assert len(events(home, "approved")) == 1

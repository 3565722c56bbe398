"""Each fault of a registry's host is named, with its remedy."""

import shutil
import socket
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from epsilo.client import doctor, enrolment, witness
from epsilo.client.enrolment import Route
from epsilo.protocol import certificates, listener, probes
from epsilo.protocol.archive import back_up
from epsilo.server import members
from epsilo.simulation.loopback import free_address

from federations import Consortium, live
from relays import Inspector, Relay


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    with live(tmp_path_factory.mktemp("doctor"), "a") as consortium:
        yield consortium


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in "no_grpc_proxy", "no_proxy", "grpc_proxy", "https_proxy", "http_proxy":
        monkeypatch.delenv(name, raising=False)


def examine(folder, **options):
    findings = doctor.examine(folder, **{"device": "cpu"} | options)
    return {finding.check: f"{finding.state}: {finding.text}" for finding in findings}


def failures(consortium, **route):
    found = examine(consortium.folder / "a", route=Route(**route))
    return " ".join(f"{name} {text}" for name, text in found.items() if text.startswith("failed"))


def test_a_sound_registry_passes_and_stays_connected(consortium, caplog):
    found = examine(consortium.folder / "a")
    assert (
        " ".join(found) == "name proxy connection tls certificate clock gpu disk ledger backup data"
    )
    assert {name for name, text in found.items() if not text.startswith("ok")} <= {"backup", "disk"}
    assert "pathology" in found["data"]
    assert consortium.connected() == {"a"}
    assert "trying again" not in caplog.text


def test_an_invitation_is_tried_and_not_used_up(consortium):
    invitation, folder = consortium.invite("new"), consortium.folder / "new"
    found = examine(folder, invitation=invitation)
    assert (found["certificate"][:2], found["data"][:7], folder.exists()) == (
        "ok",
        "skipped",
        False,
    )
    enrolment.join(invitation, folder, max_epsilon=8)
    assert "Run `epsilo registry add`" in examine(folder)["data"]
    members.revoke(consortium.hub, "new")
    assert "was revoked. Ask for a new invitation" in examine(folder)["certificate"]


def test_an_unknown_name_skips_what_depends_on_it(consortium, monkeypatch):
    def unknown(*arguments):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    found = examine(consortium.folder / "a")
    assert "Check its spelling and this machine's DNS" in found["name"]
    assert (found["tls"][:7], found["ledger"][:2]) == ("skipped", "ok")


def test_a_closed_port_and_a_name_that_the_coordinator_lacks(consortium):
    assert "connection failed" in failures(consortium, address=free_address())
    address = consortium.hub["address"].replace("127.0.0.1", "localhost")
    assert "--also localhost" in failures(consortium, address=address)


def test_a_proxy_that_is_away_or_wants_a_login(consortium, monkeypatch):
    assert "proxy cannot be reached" in failures(consortium, proxy=f"http://{free_address()}")
    with Relay(consortium.hub["address"], proxy=True, login="us:secret") as relay:
        assert "Give its login" in failures(consortium, proxy=f"http://{relay.address}")
        monkeypatch.setenv("https_proxy", f"http://us:secret@{relay.address}")
        relay.asked.clear()
        found = examine(consortium.folder / "a")
        assert (found["proxy"], found["clock"][:2]) == (f"ok: {relay.address} answers.", "ok")
        assert relay.asked == [consortium.hub["address"]] * 2  # by the doctor, and by gRPC
        assert "secret" not in str(found)
        monkeypatch.setenv("no_proxy", "example.org, 127.0.0.0/8")
        assert "None is used" in examine(consortium.folder / "a")["proxy"]
        assert len(relay.asked) == 2


def test_tls_inspection_is_named(consortium, tmp_path, monkeypatch):
    name = certificates._name
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "_name", lambda text: name("Hospital firewall"))
        forged = certificates.Authority.create()
    (pem := tmp_path / "firewall.pem").write_text(forged.key + forged.certificate)
    with Inspector(consortium.hub["address"], pem) as inspector:
        found = failures(consortium, address=inspector.address)
    assert "from O=Hospital firewall" in found
    assert "exempted from TLS inspection" in found


def test_a_wrong_clock(consortium, monkeypatch):
    later = SimpleNamespace(time=lambda: time.time() + 3600.4, monotonic=time.monotonic)
    monkeypatch.setattr(listener, "time", later)
    assert "warning: 3,600 seconds behind" in examine(consortium.folder / "a")["clock"]
    monkeypatch.setattr(certificates, "CLOCK_SKEW", timedelta(days=-2))
    key = certificates.new_key()
    early = consortium.hub.authority.issue_to_server(["127.0.0.1"], key)
    monkeypatch.setattr(probes, "peek_certificate", lambda *_: certificates.load_certificate(early))
    assert "day behind the coordinator. Set this machine's clock" in failures(consortium)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a host with no GPU")
def test_a_gpu_that_cannot_be_used(tmp_path, monkeypatch):
    assert examine(tmp_path, device="cuda")["gpu"].startswith("failed: No device is named")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "--gpus all" in examine(tmp_path, device="auto")["gpu"]
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert "use the CUDA image" in examine(tmp_path, device="auto")["gpu"]


def test_the_home_is_checked_even_with_no_link(tmp_path, monkeypatch):
    home = Consortium(tmp_path, "a").homes["a"]
    back_up(home, tmp_path / "a.zip")
    assert "Run `epsilo registry witness`" in examine(home.folder)["backup"]
    witness.appoint(home, tmp_path / "witness")
    (piece := home.folder / "records/1/records-000000.parquet").write_bytes(b"cut")
    home.database.run("DELETE FROM log WHERE sequence = 2")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**8))
    found = examine(home.folder)
    assert "new invitation" in found["certificate"]
    assert found["disk"].startswith("warning")
    assert "lost with the home's disk" in found["backup"]
    assert "The log was altered" in found["ledger"]
    assert f"{piece} is missing or damaged" in found["data"]

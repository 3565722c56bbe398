"""The console beside the real commands: its address, its health, and the services' logs."""

import io
import json
import logging
import os
import socket
import subprocess
import sys

import pytest

from epsilo.cli.json_logs import JsonFormatter
from epsilo.cli.output import log_handler
from epsilo.cli.running import change_account
from epsilo.client import service
from epsilo.client.home import RegistryHome
from epsilo.client.registry import DurableRegistry
from epsilo.console.accounts import is_password, list_accounts
from epsilo.console.coordinator import CoordinatorConsole
from epsilo.console.serving import serving
from epsilo.server.members import list_standings
from epsilo.server.service import Pulse
from epsilo.server.submission import submit
from epsilo.simulation.loopback import free_address
from epsilo.study.errors import EpsiloError

from builders import make_study
from consoles import PASSWORD, User
from federations import LinkedConsortium, events, live, until


@pytest.fixture
def consortium(tmp_path):
    with LinkedConsortium(tmp_path, names="") as consortium:
        yield consortium


def test_one_command_goes_from_an_invitation_to_connected(consortium, tmp_path):
    invitation, output = consortium.invite("utah"), tmp_path / "output"
    settings = {"HOME": tmp_path / "utah", "INVITATION": invitation, "MAX_EPSILON": 4}
    settings |= {"DELTA": 1e-6, "CONSOLE": (address := free_address()), "LOG_FORMAT": "json"}
    environment = os.environ | {f"EPSILO_{key}": str(value) for key, value in settings.items()}
    command = [sys.executable, "-m", "epsilo.cli", "registry", "run"]
    with output.open("w") as file, User(f"http://{address}") as user:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        try:
            until(lambda: "unreachable" in output.read_text(), 120)
            assert user.get("/health").status_code == 503
            consortium.serve()
            until(lambda: consortium.connected() == {"utah"})
            assert user.get("/health").json() == {"status": "ok"}
            until(lambda: "epsilo_connected 1" in user.get("/metrics").text)
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    assert [line["event"] for line in lines] == ["console", "unreachable", "connected"]

    until(lambda: not consortium.connected())
    (standing,) = list_standings(consortium.hub)
    assert standing.expires - standing.seen == pytest.approx(90 * 86_400, abs=300)

    invitation.unlink()  # a restart needs none, and cannot raise the limit
    home = service.prepare(tmp_path / "utah", invitation, max_epsilon=100)
    assert (home.policy.max_epsilon, home.policy.delta) == (4, 1e-6)
    consortium.spawn(service.run, home, invitation=invitation, stopping=consortium.stopping)
    until(lambda: consortium.connected() == {"utah"})


def test_joining_needs_a_limit(consortium, tmp_path):
    with pytest.raises(EpsiloError, match="--max-epsilon"):
        service.prepare(tmp_path / "utah", consortium.invite("utah"))
    assert not RegistryHome.exists(tmp_path / "utah")


def test_a_taken_port_is_an_error_only_if_it_was_asked_for(consortium, caplog):
    caplog.set_level(logging.INFO, "epsilo")
    side = CoordinatorConsole(consortium.hub.folder, pulse := Pulse())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        side.PORT = taken.getsockname()[1]
        with serving(side) as where, User(where) as user:
            assert where.startswith("http://127.0.0.1:")
            assert f"The console is at {where}" in caplog.text
            assert user.get("/health").status_code == 503
            consortium.serve(pulse=pulse)
            until(lambda: user.get("/health").status_code == 200)
        for address, message in (f"127.0.0.1:{side.PORT}", "Free the port"), ("80", "Give a host"):
            with pytest.raises(EpsiloError, match=message), serving(side, address):
                pass
        with serving(side, "off") as where:
            assert where == "off"


def test_json_logs_quote_no_record(tmp_path, monkeypatch, caplog):
    secret = "MRN-" + "0012345"

    def fail(*arguments):
        logging.getLogger("epsilo.privacy.deep_gradients").error(f"Cannot read {secret}")
        raise ValueError(secret)

    monkeypatch.setattr(DurableRegistry, "release", fail)
    with live(tmp_path, "a", patients=1) as consortium:
        submit(consortium.hub, make_study())
        until(lambda: "A request failed" in caplog.text)
    lines = [JsonFormatter().format(record) for record in caplog.records]
    assert secret not in "".join(lines)
    fault = next(line for line in map(json.loads, lines) if line.get("event") == "fault")
    assert fault["error"]["type"] == "ValueError"
    assert fault["error"]["trace"][-1].endswith(" fail")
    text = "".join(map(log_handler().format, caplog.records))
    assert f"nothing was sent. {secret}" in text


def test_a_password_may_come_through_a_pipe(consortium, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{PASSWORD}\r\n"))
    change_account(consortium.hub, "ana", remove=False, by="it")
    assert is_password(PASSWORD, list_accounts(consortium.hub)["ana"])
    assert events(consortium.hub, "password set") == [{"account": "ana", "by": "it"}]
    with pytest.raises(EpsiloError, match="Did you mean 'ana'"):
        change_account(consortium.hub, "anna", remove=True, by=None)


def test_status_loads_neither_torch_nor_the_web_stack(consortium):
    command = [sys.executable, "-X", "importtime", "-m", "epsilo.cli", "coordinator", "status"]
    arguments = [*command, "--home", consortium.hub.folder]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert " typer\n" in imports
    assert not any(f" {name}\n" in imports for name in ("torch", "starlette", "uvicorn", "jinja2"))

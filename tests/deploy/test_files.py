"""Each file in deploy/ passes its own tool, and confines what it runs. A missing tool skips."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from epsilo.cli.main import app
from epsilo.client import witness
from epsilo.protocol.storage import IN_CONTAINER

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"

REGISTRY = "image=ours,registry.invitationSecret=utah,registry.maxEpsilon=8"
COORDINATOR = "image=ours,role=coordinator,coordinator.address=hub.example.org:443"


def tool(command, *paths, status=0, **environment):
    words = shlex.split(command)
    if not shutil.which(words[0]):
        pytest.skip(f"it needs {words[0]}")
    done = subprocess.run(
        [*words, *paths], cwd=DEPLOY, env=os.environ | environment, capture_output=True, text=True
    )
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done.stdout + done.stderr


def compose(*files, status=0, **environment):
    program = "docker-compose" if shutil.which("docker-compose") else "docker compose"
    if "Compose version" not in tool(f"{program} version", status=None):
        pytest.skip("it needs Docker Compose, version 2 or later")
    listed = " ".join(f"--file compose/{name}.yaml" for name in files)
    text = tool(f"{program} {listed} config --format json", status=status, **environment)
    return text if status else json.loads(text)


def render(values):
    text = tool(f"helm template utah helm/epsilo --set {values}")
    return {(own["kind"], own["metadata"]["name"]): own for own in yaml.safe_load_all(text)}


@pytest.mark.parametrize("files", [["registry"], ["registry", "gpu"], ["coordinator"], ["trial"]])
def test_compose_confines_every_service_and_publishes_no_console(files):
    given = {"RECORDS": "/r", "BACKUPS": "/b", "INVITATION": "/i", "EPSILO_MAX_EPSILON": "8"}
    config = compose(*files, **given)
    for service in config["services"].values():
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        for port in service.get("ports", []):
            assert port["target"] == 8443 or port["host_ip"] == "127.0.0.1"
        volumes = {volume["target"]: volume for volume in service["volumes"]}
        assert "/data" not in volumes or volumes["/data"]["read_only"]
        state = config["volumes"][volumes["/state"]["source"]]
        assert state.get("external", False) == (files != ["trial"])


def test_compose_assumes_no_limit():
    given = {"RECORDS": "/r", "BACKUPS": "/b", "INVITATION": "/i", "EPSILO_MAX_EPSILON": ""}
    assert "the most that any patient" in compose("registry", status=1, **given)


@pytest.mark.parametrize("values", [REGISTRY, COORDINATOR])
def test_the_chart_runs_one_confined_pod_on_a_claim(values):
    assert "0 chart(s) failed" in tool(f"helm lint --strict helm/epsilo --set {values}")
    made = render(f"{values},backupClaim=safe,registry.recordsClaim=exports")
    spec = made["StatefulSet", "utah"]["spec"]
    pod = spec["template"]["spec"]
    assert (spec["replicas"], spec["volumeClaimTemplates"][0]["metadata"]["name"]) == (1, "state")
    for container in pod["containers"] + pod.get("initContainers", []):
        assert container["securityContext"]["readOnlyRootFilesystem"]
        mounted = {mount["name"] for mount in container["volumeMounts"]}
        assert mounted == {"state", *(volume["name"] for volume in pod["volumes"])}
    assert pod["containers"][0]["env"][0]["value"].startswith("127.0.0.1:")
    link = made.get(("Service", "utah"))
    assert (link and link["spec"]["ports"][0]["port"]) == (443 if values == COORDINATOR else None)


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ("role=registry", "image"),
        (f"{REGISTRY},role=hub", "role"),
        (f"{REGISTRY},registry.maxEpsilon=", "registry.maxEpsilon"),
        (f"{COORDINATOR},coordinator.address=hub", "coordinator.address"),
    ],
)
def test_the_chart_names_a_value_that_is_wrong(values, key):
    assert f"{key}: Give" in tool(f"helm template utah helm/epsilo --set {values}", status=1)


def test_systemd_finds_nothing_amiss(tmp_path):
    shutil.copytree(DEPLOY / "systemd", tmp_path, dirs_exist_ok=True)
    for unit in tmp_path.glob("*.service"):  # it looks for the program
        unit.write_text(unit.read_text().replace("/opt/epsilo/bin/epsilo", sys.executable))
    names = "registry.service", "coordinator.service", "backup@registry.timer"
    assert tool("systemd-analyze verify", *(tmp_path / f"epsilo-{name}" for name in names)) == ""


def test_the_scripts_pass_shellcheck():
    assert tool("shellcheck compose/trial.sh hpc/registry.sbatch") == ""


def test_a_build_sees_every_source_folder():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    lines = (ROOT / ".dockerignore").read_text(encoding="utf-8").splitlines()
    assert {f"!{name}" for name in project["tool"]["setuptools"]["package-dir"].values()} <= {
        *lines
    }


def test_every_variable_that_the_files_set_is_read():
    def variables(command):
        own = {parameter.envvar for parameter in command.params}
        return own.union(*map(variables, getattr(command, "commands", {}).values()))

    files = (path for path in DEPLOY.rglob("*") if path.is_file() and path.suffix != ".whl")
    named = {name for path in files for name in re.findall(r"EPSILO_\w+", path.read_text("utf-8"))}
    assert named - variables(get_command(app)) == {IN_CONTAINER, witness.FOLDER}

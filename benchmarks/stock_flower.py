"""Epsilo's apps on Flower's own SuperLink and SuperNodes, on loopback and with no TLS."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from epsilo.client import enrolment
from epsilo.server.home import CoordinatorHome
from epsilo.simulation.loopback import free_address

APP = Path(__file__).parents[1] / "examples" / "flower"
ISOLATED = shlex.split(
    "env EPSILO_ISOLATED=1 unshare --map-root-user --net --mount-proc --pid --kill-child "
    """sh -c 'ip link set lo up && exec "$@"' sh"""
)
"""Put before a command, it gives it its own mounts, and a network with nothing but loopback.

Every process that it starts ends with it, even those that Flower detaches.
"""


def is_isolated():
    return "EPSILO_ISOLATED" in os.environ


class StockFederation:
    """The counterpart of `LoopbackFederation`."""

    def __init__(self, folder):
        assert is_isolated(), "a SuperLink has no login, and runs whatever it is sent"
        self.folder, self.address = folder, free_address()
        self.hub = CoordinatorHome.establish(folder / "coordinator", self.address)
        self.homes, self._processes = {}, {}

    def __enter__(self):
        options = f"--port {self.address.split(':')[1]} --disable-runtime-dependency-installation"
        self._start("superlink", "flower-superlink", "--insecure", *options.split())
        return self

    def __exit__(self, *error):
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def enrol(self, name, max_epsilon=8):
        os.environ["EPSILO_WITNESSES"] = str(self.folder)
        home = enrolment.establish(self.folder / name, name, max_epsilon=max_epsilon, delta=1e-5)
        self.homes[name] = home
        for peer in self.homes.values():
            peer.trust([other.identity.member.fingerprint for other in self.homes.values()])
        options = f"--insecure --superlink {self.address} --port {free_address().split(':')[1]}"
        config = f"--node-config=home='{home.folder}'"
        self._start(name, "flower-supernode", *options.split(), config)
        return home

    def submit(self, study):
        host, port = self.address.split(":")
        while True:
            self.check()
            with suppress(ConnectionRefusedError), socket.create_connection((host, int(port))):
                break
            time.sleep(0.2)
        (flower_home := self.folder / "run.flwr").mkdir(exist_ok=True)
        (flower_home / "config.toml").write_text(
            f'[superlink]\ndefault = "hub"\n[superlink.hub]\naddress = "{self.address}"\n'
            "insecure = true\n"
        )
        config = f"home='{self.hub.folder}' study='{study}' registries={len(self.homes)}"
        self._start("run", "flwr", "run", APP, "hub", "--run-config", config)
        assert self._processes.pop("run").wait() == 0, (self.folder / "run.log").read_text()

    def check(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()

    def _start(self, name, *command):
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(self.folder / f"{name}.flwr"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "OMP_NUM_THREADS": "1",
            "NO_PROXY": "127.0.0.1",
        }
        with (self.folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment, start_new_session=True
            )

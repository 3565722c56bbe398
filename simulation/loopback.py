"""A real federation on one machine: the same processes, link and ledgers as between hosts."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Self

from ..client import enrolment, studies, witness
from ..client.home import RegistryHome
from ..privacy.policy import Policy
from ..protocol.dialler import Unreachable
from ..server.home import CoordinatorHome
from ..server.members import invite
from ..study.errors import EpsiloError

COORDINATOR = "coordinator"

_START_UP = 300  # seconds, on a machine that is very busy


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class LoopbackFederation:
    """Starts a coordinator in a new folder, and stops all of its processes on leaving."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.hub = CoordinatorHome.establish(folder / COORDINATOR, free_address())
        self.homes: dict[str, RegistryHome] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self.start(COORDINATOR)
        return self

    def __exit__(self, *error: object) -> None:
        for name in list(self._processes):
            self.kill(name)

    def enrol(self, name: str, *options: str, max_epsilon: float = 8) -> RegistryHome:
        """Invite a registry, pin it with all of its peers, and run it with these `options`."""
        invite(self.hub, name, invitation := self.folder / f"{name}.invite")
        deadline = time.monotonic() + _START_UP
        policy = Policy(max_epsilon=max_epsilon, delta=1e-5)
        home = RegistryHome.establish(self.folder / name, name, policy)
        witness.appoint(home, self.folder / f"{name}.witness")
        while name not in self.homes:
            try:
                self.homes[name] = enrolment.join(invitation, home.folder)
            except Unreachable:
                self.check()
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        for peer in self.homes.values():
            peer.trust([home.identity.member.fingerprint])
            home.trust([peer.identity.member.fingerprint])
        self.start(name, *options)
        return home

    def approve(self, study: str) -> None:
        for home in self.homes.values():
            studies.approve(home, studies.find_named(home, study, wait=_START_UP))

    def start(self, name: str, *options: str) -> None:
        """Start a party's service. Its output goes to `NAME.log`."""
        service = ["coordinator", "serve"] if name == COORDINATOR else ["registry", "run"]
        command = [sys.executable, "-m", "epsilo.cli", *service, "--home", self.folder / name]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "no_grpc_proxy": "127.0.0.1"}
        with (self.folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [*command, *options], stdout=log, stderr=log, env=environment
            )

    def kill(self, name: str) -> None:
        (process := self._processes.pop(name)).kill()
        process.wait()

    def check(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise EpsiloError(f"{name} has stopped. See {self.folder / name}.log.")

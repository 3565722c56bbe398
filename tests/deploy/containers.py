"""Builds the images with buildah, and runs them as hosts on a network of namespaces. Needs root."""

import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
USER = 10001
COORDINATOR = "10.77.0.1"


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


class Engine:
    """On leaving, it removes its processes, namespaces and containers. Its `images` stay."""

    def __init__(self, folder, images):
        self.folder, self.hosts = folder, []
        storage = ["--root", images / "root", "--runroot", images / "run"]
        self.buildah = ["buildah", *storage]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for host in self.hosts:
            for pid in host.pids():
                os.kill(pid, signal.SIGKILL)
            call("ip", "netns", "delete", host.namespace)
        call(*self.buildah, "rm", "--all")

    def build(self, rootfs):
        if "localhost/base" not in call(*self.buildah, "images"):
            base = call(*self.buildah, "from", "scratch")
            call(*self.buildah, "add", base, rootfs, "/")
            call(*self.buildah, "commit", "--rm", base, "base")
        options = "--isolation chroot --format docker --layers --build-arg BASE=localhost/base"
        build = shlex.join(map(str, [*self.buildah, "build", *options.split()]))
        offline = f"BUILD=unshare --net {build} --build-arg OFFLINE=1"
        call("make", "--directory", ROOT, "images", offline)


class Host:
    """A container in a network namespace. The first is the coordinator, which alone sees others."""

    def __init__(self, engine, name, image, volumes):
        self.engine, self.name, self.volumes = engine, name, volumes
        self.namespace, self.service = f"epsilo-{os.getpid()}-{name}", None
        self.log = engine.folder / f"{name}.log"
        hosts = f"--add-host=coordinator:{COORDINATOR}"
        self.container = call(*engine.buildah, "from", hosts, f"localhost/{image}")
        self.root = Path(call(*engine.buildah, "mount", self.container))
        for point in "data", "trial":  # an engine makes these before the root turns read-only
            (self.root / point).mkdir()
        for point in "etc/hosts", "etc/hostname", "etc/resolv.conf":
            (self.root / point).touch()
        call("ip", "netns", "add", self.namespace)
        engine.hosts.append(self)
        self._ip("link set lo up")
        if (hub := engine.hosts[0]) is self:
            self._ip(f"address add {COORDINATOR}/32 dev lo")
            return
        near, far = (f"10.77.{len(engine.hosts)}.{end}" for end in (2, 1))
        self._ip(f"link add name eth0 type veth peer name to-{name} netns {hub.namespace}")
        for host, device, address in (self, "eth0", near), (hub, f"to-{name}", far):
            host._ip(f"address add {address}/30 dev {device}")
            host._ip(f"link set dev {device} up")
        self._ip(f"route add {COORDINATOR} via {far}")

    def _ip(self, command):
        call("ip", "-netns", self.namespace, *command.split())

    def _command(self, words, environment):
        # `buildah run` has no --read-only and no --tmpfs, so the host's side provides both.
        confine = (
            'mount -o bind,ro "$0" "$0" && mount -t tmpfs tmp "$0/tmp" '
            '&& mount -t tmpfs -o mode=755 run "$0/run" && exec "$@"'
        )
        return [
            *("ip", "netns", "exec", self.namespace, "sh", "-c", confine, self.root),
            *(*self.engine.buildah, "run", "--isolation", "chroot", "--cap-drop", "all"),
            *(f"--volume={volume}" for volume in self.volumes),
            *(f"--env={key}={value}" for key, value in environment.items()),
            *("--env=OMP_NUM_THREADS=1", self.container, "--", *words),
        ]

    def run(self, command, *, status=0, **environment):
        """Like `docker exec`. Return what it prints, with its errors if it fails."""
        words = self._command(shlex.split(command), environment)
        done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert status in (None, done.returncode), f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout + (done.stderr if done.returncode else "")

    def setting(self, name):
        """Return a list from the image's configuration."""
        template = f"{{{{range .Docker.Config.{name}}}}}{{{{.}}}} {{{{end}}}}"
        return call(*self.engine.buildah, "inspect", "--format", template, self.container).split()

    def start(self, **environment):
        """Like `docker run` with no command."""
        words = self._command(self.setting("Entrypoint") + self.setting("Cmd"), environment)
        with self.log.open("ab") as log:
            self.service = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def is_healthy(self):
        assert self.service.poll() is None, self.log.read_text()
        check = self._command(self.setting("Healthcheck.Test")[1:], {})
        return subprocess.run(check, capture_output=True).returncode == 0

    def stop(self, number=signal.SIGTERM):
        """Signal the service. Return its exit status, and the seconds that it took to end."""
        commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in self.pids()}
        (pid,) = (pid for pid, own in commands.items() if own.startswith(b"/opt/epsilo/bin/python"))
        start = time.monotonic()
        os.kill(pid, number)
        return self.service.wait(60), time.monotonic() - start

    def pids(self):
        return [int(pid) for pid in call("ip", "netns", "pids", self.namespace).split()]

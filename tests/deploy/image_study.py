"""Builds the images with no network, and runs a study and a restore between them.

    python tests/deploy/image_study.py ROOTFS

ROOTFS is a Debian system with python3-venv. It needs root, buildah, iproute2 and overlay mounts.
The images are kept beside it, in `images`.
"""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from containers import ROOT, USER, Engine, Host, call

NAMES = "utah", "iowa"
_START = time.monotonic()


def note(text):
    print(f"{time.monotonic() - _START:5.0f} s  {text}", flush=True)


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.5)


def volume(engine, name):
    (folder := engine.folder / name).mkdir(0o700)
    os.chown(folder, USER, USER)
    return folder


def connected(hub):
    status = json.loads(hub.run("epsilo coordinator status --json"))
    return {own["name"] for own in status["registries"] if own["state"] == "connected"}


def spent(host):
    return json.loads(host.run("epsilo registry budget --json"))["epsilon_spent"]


def set_up(engine):
    """As docs/deploy.md says: each party with its own volumes, and one command to connect."""
    data = volume(engine, "data")

    def party(name, role, access):
        own = [f"{volume(engine, f'{name}-{use}')}:/{use}" for use in ("state", "backup")]
        return Host(engine, name, f"epsilo-{role}", [*own, f"{data}:/data:{access}"])

    hub = party("hub", "coordinator", "rw")
    hub.run("epsilo coordinator init --address coordinator:8443")
    hub.run("epsilo synth --patients 500 --out /data/test.csv --study /data/study.toml")
    hub.start()
    until(hub.is_healthy)
    registries = [party(name, "registry", "ro") for name in NAMES]
    for seed, host in enumerate(registries, 1):
        hub.run(f"epsilo synth --patients 1500 --seed {seed} --out /data/{host.name}.csv")
        hub.run(f"epsilo coordinator invite {host.name} --out /data/{host.name}.invite")
        start = time.monotonic()
        host.start(
            EPSILO_INVITATION=f"/data/{host.name}.invite", EPSILO_MAX_EPSILON=4, EPSILO_DELTA=1e-5
        )
        until(lambda host=host: "Connected to" in host.log.read_text() or host.service.poll())
        assert host.is_healthy()
        note(
            f"{host.name} went from its invitation to connected in {time.monotonic() - start:.0f} s"
        )
    prints = " ".join(host.run("epsilo registry fingerprint") for host in registries)
    for host in registries:
        host.run(f"epsilo registry trust {prints}")
        host.run(f"epsilo registry add /data/{host.name}.csv --dataset pathology")
        host.run(f"epsilo registry backup --out /backup/{host.name}.zip")
    return hub, *registries


def check_confinement(host):
    assert host.run("id -u").strip() == str(USER)
    for path in "/var/tmp/file", "/data/file":
        assert "Read-only file system" in host.run(f"touch {path}", status=1)
    joining = "epsilo registry run --invitation /data/utah.invite --max-epsilon 4"
    assert "would vanish" in host.run(joining, status=2, EPSILO_HOME="/tmp/home")
    volumes, host.volumes = host.volumes, host.volumes[1:]
    assert "the container's own file system" in host.run(joining, status=2)
    host.volumes = volumes
    note("Not root; root and data are read-only; a home in memory or with no volume is refused")
    print(host.run("epsilo registry doctor"))


def train(hub, utah, iowa):
    hub.run("epsilo coordinator submit /data/study.toml")
    for host in utah, iowa:
        host.run("epsilo registry approve generated-reports --yes")
    until(lambda: "has begun" in iowa.log.read_text())
    iowa.stop(signal.SIGKILL)
    assert "running" in hub.run("epsilo coordinator status --json")
    iowa.start()
    hub.run("epsilo coordinator wait generated-reports --out /data/model --timeout 600")
    note(f"The study finished, though iowa was killed. Each has spent {spent(iowa):.3f}")
    assert abs(spent(utah) - 3) + abs(spent(iowa) - 3) < 1e-3
    print(utah.run("epsilo predict /data/model /data/test.csv --out /tmp/coded.csv"))


def lose_and_restore(engine, hub, utah):
    """Both go back to before the study, so only utah's witness knows of it."""
    for host in utah, hub:
        status, seconds = host.stop()
        assert status == 0, host.log.read_text()
        note(f"{host.name} ended {seconds:.1f} s after SIGTERM, with status 0")
        shutil.rmtree(engine.folder / f"{host.name}-state" / "home")
    print(hub.run("epsilo coordinator restore /backup/hub.zip --keep-certificates"))
    print(utah.run("epsilo registry restore /backup/utah.zip"))
    hub.start()
    utah.start()
    until(lambda: connected(hub) == set(NAMES))
    hub.run("epsilo coordinator submit /data/study.toml")
    assert abs(spent(utah) - 3) < 1e-3
    assert "past its limit" in utah.run("epsilo registry approve generated-reports --yes", status=2)
    note("Both homes were lost and restored, and utah refuses to spend the same budget again")


def try_trial(engine, hub, utah, iowa):
    """Do what trial.yaml does, with its own script."""
    shared = [f"{volume(engine, 'trial')}:/state", f"{ROOT / 'deploy/compose'}:/trial:ro"]
    for host in hub, utah, iowa:
        assert host.stop()[0] == 0
        host.volumes = shared
    assert hub.run("sh /trial/trial.sh").endswith(hub.run("sh /trial/trial.sh"))
    hub.start(EPSILO_HOME="/state/coordinator")
    for host in utah, iowa:
        host.start(
            EPSILO_HOME=f"/state/{host.name}", EPSILO_INVITATION=f"/state/{host.name}.invite"
        )
    home = "--home /state/coordinator"
    until(lambda: hub.run(f"epsilo coordinator status {home}").count("connected") == 2)
    hub.run(f"epsilo coordinator submit /state/study.toml {home}")
    for host in utah, iowa:
        host.run(f"epsilo registry approve generated-reports --yes --home /state/{host.name}")
    hub.run(f"epsilo coordinator wait generated-reports --timeout 600 {home}")
    note("The trial federation finished its study")


def main(rootfs):
    with (
        TemporaryDirectory(dir=rootfs.parent) as folder,
        Engine(Path(folder), rootfs.with_name("images")) as engine,
    ):
        engine.folder.chmod(0o711)
        engine.build(rootfs)
        note(f"Built.\n{call(*engine.buildah, 'images')}")
        hub, utah, iowa = set_up(engine)
        hub.run("epsilo coordinator backup --out /backup/hub.zip")
        check_confinement(utah)
        train(hub, utah, iowa)
        lose_and_restore(engine, hub, utah)
        try_trial(engine, hub, utah, iowa)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

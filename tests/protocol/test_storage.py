"""No ledger is kept where it would vanish, or where locks do not hold."""

import os
import shutil
import subprocess
import sys

import pytest

from epsilo.client import enrolment
from epsilo.protocol import storage
from epsilo.protocol.archive import back_up
from epsilo.protocol.home import Home
from epsilo.study.errors import EpsiloError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mounts")

IGNORE_LOCKS = """
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
#undef fcntl
int fcntl64(int file, int command, long argument) {
    return command == F_SETLK ? (errno = ERROR, ERROR ? -1 : 0)
                              : syscall(SYS_fcntl, file, command, argument);
}
__asm__(".globl fcntl; .set fcntl, fcntl64");  // SQLite calls one or the other
"""


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """In a container, puts a line of the kernel's list of mounts on the folder that it returns."""
    monkeypatch.setenv(storage.IN_CONTAINER, "1")
    monkeypatch.setattr(storage, "_MOUNTS", listing := tmp_path / "mountinfo")

    def mount(origin, kind, options="rw", point=tmp_path / "our state"):
        shown = str(point).replace(" ", "\\040")
        listing.write_text(
            "1 0 0:30 / / rw,relatime master:1 - overlay overlay rw,lowerdir=/a:/b\n"
            f"2 1 8:1 / {shown} rw - ext4 /dev/hidden rw\n"
            f"3 2 8:2 {origin} {shown} rw,relatime - {kind} /dev/sdb {options}\n"
        )
        return tmp_path / "our state" / "home"

    return mount


def establish(folder):
    return enrolment.establish(folder, "a", max_epsilon=8)


@pytest.mark.parametrize(
    ("line", "place"),
    [
        (("/", "ext4", "rw", "/data"), "the container's own file system"),
        (("/", "tmpfs"), "memory"),
        ((f"/var/lib/docker/volumes/{'5e' * 32}/_data", "ext4"), "an anonymous volume"),
        (("/var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/state", "xfs"), "an emptyDir"),
    ],
)
def test_a_container_makes_and_serves_no_home_that_would_vanish(mount, line, place):
    with pytest.raises(EpsiloError, match=f"This is in {place}.*--volume"):
        establish(folder := mount(*line))
    assert not folder.exists()
    home = establish(mount("/var/lib/docker/volumes/epsilo/_data", "ext4"))
    mount(*line)
    with pytest.raises(EpsiloError, match="would vanish"), home.occupied():
        pass
    with pytest.raises(EpsiloError, match="would vanish"):
        back_up(home, folder.with_name("a.zip"))


@pytest.mark.parametrize(
    ("kind", "option"), [("nfs", "local_lock=all"), ("lustre", "localflock"), ("cifs", "nobrl")]
)
def test_locks_that_other_hosts_do_not_see_are_refused(mount, kind, option):
    with pytest.raises(EpsiloError, match=f"cannot lock files .it is mounted with {option}"):
        establish(mount("/", kind, f"rw,{option}"))


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
@pytest.mark.parametrize(("error", "cause"), [("0", "a second process"), ("ENOSYS", "I/O error")])
def test_storage_that_ignores_or_lacks_locks_is_refused(tmp_path, error, cause):
    build = ["cc", "-shared", "-fPIC", f"-DERROR={error}", "-xc", "-", "-o", tmp_path / "shim.so"]
    subprocess.run(build, input=IGNORE_LOCKS, text=True, check=True)
    command = f"-m epsilo.cli coordinator init --address localhost:1 --home {tmp_path}/hub"
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "shim.so")}
    run = subprocess.run(
        [sys.executable, *command.split()], env=environment, capture_output=True, text=True
    )
    assert "cannot lock files" in run.stderr
    assert cause in run.stderr
    assert not list((tmp_path / "hub").iterdir())


def test_a_home_that_cannot_be_reached_is_not_taken_for_absent(tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)  # unlike permissions, this stops root too
    assert not Home.exists(tmp_path / "absent")
    with pytest.raises(EpsiloError, match="symbolic links"):
        Home.exists(loop)

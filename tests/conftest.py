import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from stock_flower import ISOLATED, is_isolated

os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112 (gRPC's own spelling)
os.environ["EPSILO_WITNESSES"] = "off"  # so that none is left in the user's own folder
os.environ["HF_HUB_ETAG_TIMEOUT"] = "120"  # seconds, after which a test that needs the hub skips

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets. The studies and reference figures lie beside it."""
    if not (folder := os.environ.get("EPSILO_DATA")):
        pytest.skip("EPSILO_DATA is not set")
    return Path(folder).resolve()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a test that is marked `isolated` in another pytest, inside the namespaces."""
    if not pyfuncitem.get_closest_marker("isolated") or is_isolated():
        return None
    if not shutil.which("unshare") or subprocess.call([*ISOLATED, "true"]):
        pytest.skip("it needs Linux's user namespaces, and iproute2")
    command = [*ISOLATED, sys.executable, "-m", "pytest", "-q", pyfuncitem.nodeid]
    inner = subprocess.run(command, cwd=pyfuncitem.config.rootpath, capture_output=True, text=True)
    assert inner.returncode == 0, inner.stdout + inner.stderr
    return True

import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112 (gRPC's own spelling)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets. The studies and reference figures lie beside it."""
    if not (folder := os.environ.get("EPSILO_DATA")):
        pytest.skip("EPSILO_DATA is not set")
    return Path(folder).resolve()

import pytest


@pytest.fixture(params=[False, True], ids=["torch", "oneDNN"])
def either_library(request, monkeypatch):
    """For matrix products. Otherwise the processor decides which of the two is tested."""
    monkeypatch.setattr("epsilo.models.layers._PREFERS_ONEDNN", request.param)

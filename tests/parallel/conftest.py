import pytest

from tests.devices import DEVICE


@pytest.fixture(params=["auto", "gloo" if DEVICE == "cpu" else "nccl"])
def backend(request, monkeypatch):
    """Runs a test's ranks with shared memory, and then without."""
    if request.param == "nccl":
        monkeypatch.setenv("COSTEP_TEST_NCCL", "1")
    else:
        monkeypatch.setenv("COSTEP_BACKEND", request.param)
    return request.param


@pytest.fixture(params=["averaged", "fused", "sharded", "in_backward"])
def mode(request):
    return request.param

import pytest
import torch

from costep import _optim
from tests.devices import DEVICE
from tests.optim.rules import RULES


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=RULES, ids=str)
def rule(request):
    return request.param


BUILDS = _optim.instruction_sets() if DEVICE == "cpu" else ["gpu"]


@pytest.fixture(params=[*BUILDS, "aten"])
def isa(request, monkeypatch):
    """Each build of the kernels, and the ATen path that other devices take."""
    if request.param != "gpu":
        monkeypatch.setenv("COSTEP_ISA", request.param)
    return request.param

"""Where no option is given, a rule has its functional form's in PyTorch."""

import inspect

import pytest
import torch
from torch.distributed.optim.utils import functional_optim_map

from costep import rpc
from costep.optim import DistributedOptimizer, as_functional_optim

pytestmark = pytest.mark.usefixtures("job")


@pytest.mark.parametrize("cls", functional_optim_map, ids=lambda c: c.__name__)
def test_defaults_are_the_functional_ones(cls):
    theirs = inspect.signature(functional_optim_map[cls].__init__).parameters
    weight = rpc.RRef(torch.ones(2, requires_grad=True))
    for ours in as_functional_optim(cls), DistributedOptimizer(cls, [weight]):
        names = (theirs.keys() & ours.defaults.keys()) - {"foreach", "fused"}
        assert "lr" in names
        for name in names:
            assert ours.defaults[name] == theirs[name].default, name

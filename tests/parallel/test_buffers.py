"""The wrapper follows a module's buffers as they are now."""

import threading

import pytest
import torch
from torch import nn

from costep import DistributedDataParallel
from tests.parallel.support import (
    assert_replicas_identical,
    batch,
    loss_of,
    on_threads,
    share,
)

SCRIPTING = threading.Lock()  # torch.jit.script is not safe on two threads


class Scaled(nn.Linear):
    """Multiplies by a buffer that `make` replaces in each call."""

    def __init__(self, make):
        super().__init__(6, 3, bias=False, dtype=torch.double)
        nn.init.constant_(self.weight, 0.1)
        self.make = make

    def forward(self, x):
        self.register_buffer("scale", self.make())
        return super().forward(x) * self.scale.flatten()[0]


@on_threads(2)
def test_statistics_that_change_under_frozen_weights(rank):
    model = DistributedDataParallel(nn.BatchNorm1d(6).double())
    model.requires_grad_(False)(share(0))
    alone = nn.BatchNorm1d(6).double()
    alone(share(0, 0, 2))
    assert torch.equal(model.module.running_mean, alone.running_mean)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.full([3, 8], n + 0.5)[:, ::2],
        lambda n: torch.full([1], n + 0.5).expand(4, 2),
        lambda n: torch.full([3, 2], n + 0.5).t(),
    ],
)
@on_threads(2)
def test_new_buffers_of_any_strides(rank, backend, make):
    model = DistributedDataParallel(Scaled(lambda: make(rank + 1)))
    for step in range(3):
        loss_of(model(share(step))).backward()
        assert torch.equal(model.module.scale, make(1))


@on_threads(2)
def test_a_cache_of_each_ranks_own_length_is_left_alone(rank, backend):
    net = Scaled(lambda: torch.ones(length))
    model = DistributedDataParallel(net)
    for length in range(1 + rank, 4 + rank):
        loss_of(model(share(0))).backward()
        assert len(net.scale) == length


@on_threads(2)
def test_a_buffer_that_a_live_graph_has_saved(rank):
    class Gated(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.gate

    def gated(value):
        net = Gated(6, 3, bias=False, dtype=torch.double)
        nn.init.constant_(net.weight, 0.1)
        net.register_buffer("gate", torch.full([3], value, dtype=torch.double))
        return net

    model = DistributedDataParallel(gated(0.0))
    model.module.gate.fill_(rank + 1)
    for loss in [loss_of(model(batch(step))) for step in range(2)]:
        loss.backward()
    nets = [gated(1.0), gated(2.0)]
    sum(loss_of(net(batch(s))) for net in nets for s in range(2)).backward()
    expected = sum(net.weight.grad for net in nets) / 2
    torch.testing.assert_close(model.module.weight.grad, expected)
    assert_replicas_identical(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "scripted", sorted({False, hasattr(torch.jit, "script")})
)
@on_threads(2)
def test_buffers_that_others_hold_stay_the_modules(rank, scripted):
    net = nn.BatchNorm1d(6).double()
    net.register_buffer("extra", torch.zeros(4))
    with SCRIPTING:
        net = torch.jit.script(net) if scripted else net
    model = DistributedDataParallel(net)
    view, mean = net.extra[:1], net.running_mean
    for step in range(3):
        view.fill_(step + rank)
        loss_of(model(share(step))).backward(retain_graph=True)
        assert net.extra[0] == view == step
        assert torch.equal(mean, net.running_mean)
        assert_replicas_identical(model)

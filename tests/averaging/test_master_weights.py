"""Half-precision weights whose steps are too small to survive rounding."""

import pytest
import torch
from torch.distributed.algorithms.model_averaging import averagers

import costep
from costep.averaging import (
    DiLoCoAverager,
    HierarchicalModelAverager,
    PeriodicModelAverager,
)
from costep.optim import PostLocalSGDOptimizer
from tests.averaging.support import assert_identical, on_ranks

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("average_state", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: PeriodicModelAverager(4),
        lambda: HierarchicalModelAverager({4: 2}),
        lambda: DiLoCoAverager(4),
        lambda: DiLoCoAverager(4, delay=2),
    ],
)
def test_masters_follow_a_float32_run(make, average_state):
    def run(rank, dtype, library, **options):
        weight = torch.ones(3, dtype=dtype, requires_grad=True)
        inner = library.SGD([weight], lr=1e-4, momentum=0.5, **options)
        optimizer = PostLocalSGDOptimizer(
            inner, make(), average_state=average_state
        )
        weight.grad = torch.full_like(weight, 3 - 4 * rank)
        for _ in range(43):
            optimizer.step()
        optimizer.synchronize()
        return weight.detach(), inner.state[weight].get("master_weight")

    def work(rank):
        expected, _ = run(rank, torch.float32, torch.optim)
        weight, master = run(
            rank, torch.bfloat16, costep.optim, master_weights=True
        )
        torch.testing.assert_close(master, expected, rtol=0, atol=1e-5)
        assert_identical(weight, master.bfloat16())
        assert (weight < 1).all()

    on_ranks(2, work)


def test_pytorchs_averager_gets_the_masters_too():
    def work(rank):
        weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
        inner = costep.optim.SGD([weight], lr=2**-12, master_weights=True)
        averager = averagers.PeriodicModelAverager(4, 3)
        optimizer = PostLocalSGDOptimizer(inner, averager)
        weight.grad = torch.full_like(weight, 3 - 4 * rank)
        for _ in range(64):
            optimizer.step()
        return weight.item()

    assert on_ranks(2, work) == [1 - 2**-6] * 2


def test_assigned_frozen_and_never_updated_parameters():
    def work(rank):
        params = [
            torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
            for _ in range(3)
        ]
        assigned, frozen, rare = params
        inner = costep.optim.SGD(params, lr=0.5, master_weights=True)
        optimizer = PostLocalSGDOptimizer(inner, PeriodicModelAverager(2, 9))
        for param in params if rank == 0 else [assigned]:
            param.grad = torch.ones_like(param)
        optimizer.step()
        assigned.detach().fill_(2 + 2 * rank)
        frozen.requires_grad_(False)
        with torch.inference_mode():
            optimizer.synchronize()
        return assigned.item(), frozen.item(), rare.item()

    assert on_ranks(2, work) == [(3, 0.75, 0.75)] * 2

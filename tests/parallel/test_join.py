"""Ranks with uneven inputs, against one process."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join

import costep
from costep import DistributedDataParallel, UsageError
from costep.optim import ZeroRedundancyOptimizer
from tests.parallel.support import (
    Net,
    PythonAdamW,
    assert_replicas_identical,
    assert_weights,
    loss_of,
    on_threads,
    share,
    train,
    wrapped,
)

LENGTHS = [0, 4, 2]  # the steps of each rank


def loop(model, optimizer, steps, clips=False):
    """Accumulates over two passes, and halves the rate after each step."""
    for step in range(steps):
        with model.no_sync():
            loss_of(model(share(2 * step))).backward()
        loss_of(model(share(2 * step + 1))).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] /= 2


def alone(make=torch.optim.AdamW, divide_by_all=True, clips=False):
    net = Net(0)
    optimizer = make(net.parameters(), lr=0.01)
    for step in range(max(LENGTHS)):
        busy = [rank for rank, steps in enumerate(LENGTHS) if step < steps]
        for micro in (2 * step, 2 * step + 1):
            total = sum(loss_of(net(share(micro, rank, 3))) for rank in busy)
            (total / (3 if divide_by_all else len(busy))).backward()
        if clips:
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] /= 2
    return net


@pytest.mark.parametrize("divide_by_all", [True, False])
@pytest.mark.usefixtures("device")
@on_threads(3)
def test_idle_ranks_keep_up(rank, backend, mode, divide_by_all):
    model, optimizer = wrapped(mode)
    with model.join(divide_by_initial_world_size=divide_by_all):
        loop(model, optimizer, LENGTHS[rank])
    assert_weights(model, alone(divide_by_all=divide_by_all))
    assert optimizer.param_groups[0]["lr"] == 0.01 / 2 ** LENGTHS[rank]
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("mode", ["fused", "sharded"])
@on_threads(2)
def test_a_fused_optimizer_goes_on_into_the_next_epoch(rank, backend, mode):
    model, optimizer = wrapped(mode)
    expected = Net(0)
    reference = torch.optim.AdamW(expected.parameters(), 0.01)
    for epoch in range(2):
        with model.join():
            train(model, optimizer, range(1 + (rank == epoch)))
            if rank == epoch:
                # Sharded gradients can be left for step() to reduce.
                with model.no_sync() if mode == "sharded" else nullcontext():
                    train(model, optimizer, [2])
        for step, ranks in enumerate([[0, 1], [epoch], [epoch]]):
            for each in ranks:
                (loss_of(expected(share(step, each, 2))) / 2).backward()
            reference.step()
            reference.zero_grad()
    assert_weights(model, expected)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, PythonAdamW])
@on_threads(3)
def test_with_a_zero_redundancy_optimizer(rank, kind):
    model = DistributedDataParallel(Net(rank))
    zero = ZeroRedundancyOptimizer(model.parameters(), kind, lr=0.01)
    with Join([model, zero]):
        loop(model, zero, LENGTHS[rank], clips=True)
    assert_weights(model, alone(clips=True))


@on_threads(3)
def test_idle_ranks_of_a_fused_optimizer_get_the_clipped_gradients(rank):
    model, optimizer = wrapped()
    with model.join():
        loop(model, optimizer, LENGTHS[rank], clips=True)
    assert_weights(model, alone(clips=True))


@on_threads(2)
def test_a_zero_redundancy_optimizer_that_is_left_out(rank):
    model = DistributedDataParallel(Net(rank))
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    with pytest.raises(UsageError, match=r"Join\(\[model, zero"), model.join():
        train(model, zero, range(1 + rank))


@on_threads(3)
def test_buffers_come_from_a_rank_with_inputs(rank):
    net = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2)).double()
    model = DistributedDataParallel(net)
    with model.join():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, optimizer, range(LENGTHS[rank]))
    expected = nn.BatchNorm1d(6).double()
    for step, highest in enumerate([2, 2, 1, 1]):
        expected(share(step, highest, 3))
    assert torch.equal(net[0].running_var, expected.running_var)
    assert_replicas_identical(model)


@on_threads(2)
def test_throwing_on_every_rank(rank):
    model, optimizer = wrapped()
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        train(model, optimizer, range(1 + 2 * rank))


@on_threads(2)
def test_ranks_that_do_different_things_are_told(rank):
    model, optimizer = wrapped()
    with pytest.raises(RuntimeError, match="out of step"), model.join():
        loss_of(model(share(0))).backward()
        if rank == 0:
            optimizer.step()
        loss_of(model(share(1))).backward()


@pytest.mark.parametrize("mode", ["fused", "sharded", "in_backward"])
@on_threads(2)
def test_what_the_loop_edits_is_not_undone_by_an_idle_rank(rank, mode):
    def run(mode):
        model, optimizer = wrapped(mode)
        with model.join():
            for step in range(2 + 3 * rank):
                train(model, optimizer, [step])
                for param in model.parameters():
                    param.data.mul_(0.9)
                if step == 3 and clears:
                    optimizer.state.clear()
        return model

    clears = mode == "fused"
    assert_weights(run(mode), run("averaged").module)


@on_threads(2)
def test_an_optimizer_that_fell_behind_is_found_out(rank):
    model = DistributedDataParallel(nn.Linear(6, 3).double())
    optimizer = costep.optim.AdamW(model.parameters())
    with model.join():
        train(model, optimizer, range(2 + 2 * rank))
    with pytest.raises(UsageError, match=r"replicas differ.*join\(\)"):
        train(model, optimizer, range(200))

"""Fused optimizers: their state, loss scaling, and updates in backward."""

import copy
import gc
import weakref

import pytest
import torch

import costep
from costep import DistributedDataParallel
from costep.optim import apply_optimizer_in_backward
from tests.parallel.support import (
    Net,
    assert_replicas_identical,
    assert_weights,
    batch,
    loss_of,
    on_threads,
    share,
    train,
    trained_alone,
    wrapped,
)

pytestmark = pytest.mark.usefixtures("device")
both_ways = pytest.mark.parametrize("shards", [False, True])


@on_threads(2)
def test_a_whole_state_loads_at_any_time(rank, mode):
    source, saved = trained_alone(range(2))
    model, optimizer = wrapped(mode)
    for _ in range(2):
        optimizer.param_groups[0]["lr"] = 5
        model.module.load_state_dict(source.state_dict())
        optimizer.load_state_dict(saved.state_dict())
        train(model, optimizer, range(2, 4))
        assert_weights(model, trained_alone(range(4))[0])


@on_threads(2)
def test_consolidated_state_can_be_reset(rank, mode):
    model, optimizer = wrapped(mode)
    train(model, optimizer, range(2))
    optimizer.consolidate_state_dict()
    optimizer.state.clear()
    train(model, optimizer, range(2, 4))
    expected, alone = trained_alone(range(2))
    alone.state.clear()
    train(expected, alone, range(2, 4), batch)
    assert_weights(model, expected)


@on_threads(2)
def test_fusing_can_begin_and_end_between_steps(rank, backend):
    model, optimizer = wrapped("averaged")
    train(model, optimizer, range(1))
    model.fuse_optimizer(optimizer)
    train(model, optimizer, range(1, 2))
    model.unfuse_optimizer(optimizer)
    model.fuse_optimizer(optimizer, shard_gradients=True)
    train(model, optimizer, range(2, 3))
    model.unfuse_optimizer(optimizer)
    train(model, optimizer, range(3, 4))
    model.fuse_optimizer(optimizer, in_backward=True)
    train(model, optimizer, range(4, 6))
    assert_weights(model, trained_alone(range(6))[0])


@on_threads(2)
def test_a_step_reduces_what_no_pass_has(rank, backend):
    def run(net, optimizer, data):
        for step in range(2):
            loss_of(net(data(step))).backward()
            optimizer.step()
            optimizer.zero_grad()

    model = DistributedDataParallel(Net(rank, sparse=True))
    optimizer = costep.optim.SGD(model.parameters(), 0.1)
    model.fuse_optimizer(optimizer, shard_gradients=True)
    with model.no_sync():
        run(model, optimizer, share)
    expected = Net(0)
    run(expected, torch.optim.SGD(expected.parameters(), 0.1), batch)
    assert_weights(model, expected)


@both_ways
@on_threads(2)
def test_the_norm_counts_a_sparse_gradient_once(rank, shards):
    model = DistributedDataParallel(Net(rank, sparse=True))
    optimizer = costep.optim.SGD(model.parameters(), 0.1, max_grad_norm=0.05)
    model.fuse_optimizer(optimizer, shard_gradients=shards)
    train(model, optimizer, range(1))
    expected = Net(0)
    loss_of(expected(batch(0))).backward()
    norm = torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.05)
    torch.optim.SGD(expected.parameters(), 0.1).step()
    assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-12)
    assert_weights(model, expected)


@both_ways
@on_threads(3)
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank, backend, shards):
    model, optimizer = wrapped("sharded" if shards else "fused")
    scaler = costep.GradScaler(init_scale=64.0, growth_interval=2)
    scales = []
    for step, factor in enumerate([torch.inf if rank == 1 else 1, 1, 1]):
        scaler.scale(loss_of(model(share(step))) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [32, 32, 64]
    assert_weights(model, trained_alone([1, 2])[0])


@both_ways
@on_threads(2)
def test_half_precision_with_master_weights_and_a_scaler(rank, backend, shards):
    torch.manual_seed(0)
    expected = torch.nn.Linear(6, 3, device="cpu").half().double()
    expected.to(torch.get_default_device())
    model = DistributedDataParallel(copy.deepcopy(expected).half())
    optimizer = costep.optim.SGD(model.parameters(), 1e-3, master_weights=True)
    model.fuse_optimizer(optimizer, shard_gradients=shards)
    scaler = costep.GradScaler(init_scale=1024.0)
    for step in range(20):
        scaler.scale(loss_of(model(share(step).half()).float())).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    alone = torch.optim.SGD(expected.parameters(), 1e-3)
    train(expected, alone, range(20), batch)
    optimizer.consolidate_state_dict()
    master = optimizer.state[model.module.weight]["master_weight"]
    torch.testing.assert_close(
        master.double(), expected.weight, rtol=0, atol=1e-5
    )
    assert_replicas_identical(model)


@on_threads(2)
def test_in_backward_follows_a_scheduler(rank, backend):
    def run(net, optimizer, data):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            loss_of(net(data(step))).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    model, optimizer = wrapped("in_backward")
    run(model, optimizer, share)
    expected, alone = trained_alone([])
    run(expected, alone, batch)
    assert_weights(model, expected)


@pytest.mark.parametrize("period", [1, 8])
@on_threads(2)
def test_marked_parameters_update_after_the_reduction(rank, backend, period):
    net, expected = Net(rank), Net(0)
    handles, alone = [], []
    for kind, picked in ((torch.optim.AdamW, 0), (torch.optim.SGD, 1)):
        ours, theirs = ([*m.parameters()][picked::2] for m in (net, expected))
        handles.append(
            apply_optimizer_in_backward(
                kind, ours, {"lr": 0.01}, accumulation_steps=period
            )
        )
        alone.append(kind(theirs, lr=0.01))
    model = DistributedDataParallel(net, bucket_cap_mb=0.002)
    for step in range(2 * period):
        loss_of(model(share(step))).backward()
        loss_of(expected(batch(step))).backward()
        if step % period == period - 1:
            for optimizer in alone:
                optimizer.step()
                optimizer.zero_grad()
        assert_weights(model, expected)
    assert all(param.grad is None for param in model.parameters())

    for handle in handles:
        handle.remove()
    loss_of(model(share(99))).backward()
    loss_of(expected(batch(99))).backward()
    for optimizer in [*alone, *(handle.optimizer for handle in handles)]:
        optimizer.step()
    assert_weights(model, expected)


@on_threads(2)
def test_a_fused_model_is_freed(rank, mode):
    model, optimizer = wrapped(mode)
    train(model, optimizer, range(1))
    with model.join():
        pass
    alive = [*map(weakref.ref, (model, optimizer, model.module.mix))]
    del model, optimizer
    gc.collect()
    assert [each() for each in alive] == [None] * 3


@on_threads(2)
def test_gradients_too_large_for_the_cache(rank, mode):
    layer = torch.nn.Linear(2051, 2049, bias=False)
    model = costep.DistributedDataParallel(layer)
    optimizer = costep.optim.SGD(model.parameters(), lr=1)
    if mode != "averaged":
        model.fuse_optimizer(
            optimizer, mode == "in_backward", mode == "sharded"
        )
    before = layer.weight.detach().clone()
    x, y = torch.arange(2051.0), torch.arange(2049.0)
    model(x * (1 + 2 * rank)).backward(y)
    optimizer.step()
    torch.testing.assert_close(layer.weight, before - 2 * y.outer(x))

"""ZeroRedundancyOptimizer, against one process."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import costep
from costep import DistributedDataParallel, UsageError
from costep.optim import ZeroRedundancyOptimizer
from tests.devices import PEER_COUNTS_ON_CPU
from tests.parallel.support import (
    Net,
    PythonAdamW,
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


@pytest.fixture(params=[torch.optim.AdamW, PythonAdamW])
def kind(request):
    return request.param


def sharded(kind, wrapper=DistributedDataParallel, **options):
    model = wrapper(Net(dist.get_rank()))
    zero = ZeroRedundancyOptimizer(model.parameters(), kind, lr=0.01, **options)
    return model, zero


@pytest.mark.parametrize(
    "wrapper", [DistributedDataParallel, nn.parallel.DistributedDataParallel]
)
@on_threads(3)
def test_clipping_and_a_scheduler(rank, backend, kind, wrapper):
    def run(net, optimizer, data):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
        for step in range(3):

            def closure(step=step):
                optimizer.zero_grad()
                loss_of(net(data(step))).backward()
                return nn.utils.clip_grad_norm_(net.parameters(), 0.1)

            assert optimizer.step(closure) > 0.1
            scheduler.step()

    model, zero = sharded(kind, wrapper)
    expected, alone = trained_alone([])
    run(model, zero, share)
    run(expected, alone, batch)
    assert_weights(model, expected)


def test_saved_on_three_ranks_resumes_on_two(kind):
    def save(rank):
        model, zero = sharded(kind)
        train(model, zero, range(2))
        zero.consolidate_state_dict(to=2)
        saved = zero.state_dict() if rank == 2 else None
        if rank != 2:
            with pytest.raises(UsageError, match="consolidate_state_dict"):
                zero.state_dict()
        train(model, zero, [2])
        with pytest.raises(UsageError, match="consolidate_state_dict"):
            zero.state_dict()
        return saved

    def resume(rank):
        model, zero = sharded(kind, weight_decay=0.5)
        model.module.load_state_dict(source.state_dict())
        zero.load_state_dict(saved)
        train(model, zero, range(2, 4))
        assert_weights(model, trained_alone(range(4))[0])

    saved = costep.spawn(save, 3, threads=True)[2]
    source, alone = trained_alone(range(2))
    torch.testing.assert_close(
        saved["state"],
        alone.state_dict()["state"],
        check_device=PEER_COUNTS_ON_CPU,
    )
    costep.spawn(resume, 2, threads=True)


@on_threads(4)
def test_more_ranks_than_elements(rank, backend, kind):
    ours, theirs = (torch.ones(2, requires_grad=True) for _ in range(2))
    zero = ZeroRedundancyOptimizer([ours], kind, lr=0.1)
    alone = torch.optim.AdamW([theirs], lr=0.1)
    for step in range(3):
        ours.grad = theirs.grad = torch.tensor([step + 1.0, -2.0])
        zero.step()
        alone.step()
        zero.consolidate_state_dict(None)
        zero.load_state_dict(zero.state_dict())
    torch.testing.assert_close(ours, theirs)


@on_threads(2)
def test_whole_tensors_are_shared_out_evenly(rank):
    params = [torch.ones(n, requires_grad=True) for n in (1, 5, 2, 2)]
    zero = ZeroRedundancyOptimizer(params, PythonAdamW)
    assert sum(p.numel() for p in zero.optim.param_groups[0]["params"]) == 5


@on_threads(2)
def test_groups_can_be_added(rank, kind):
    def run(model, make, data):
        params = list(model.parameters())
        optimizer = make(params[:4], lr=0.01)
        for step in range(4):
            if step == 2:
                with pytest.raises(ValueError, match="more than one"):
                    optimizer.add_param_group({"params": params[3:]})
                optimizer.add_param_group({"params": params[4:], "lr": 0.1})
            model.zero_grad()
            train(model, optimizer, [step], data)

    model, expected = DistributedDataParallel(Net(rank)), Net(0)
    run(model, lambda p, lr: ZeroRedundancyOptimizer(p, kind, lr=lr), share)
    run(expected, torch.optim.AdamW, batch)
    assert_weights(model, expected)


@pytest.mark.parametrize("calls_step", [False, True])
@on_threads(2)
def test_the_first_overlapped_steps_both_update(rank, backend, calls_step):
    model, zero = sharded(torch.optim.AdamW, overlap_with_ddp=True)
    for step in range(2):
        loss_of(model(share(step))).backward()
        if calls_step:
            zero.step()
        assert_weights(model, trained_alone(range(step + 1))[0])


@on_threads(2)
def test_an_overlapped_optimizer_need_not_be_kept(rank):
    model = sharded(torch.optim.AdamW, overlap_with_ddp=True)[0]
    gc.collect()
    loss_of(model(share(0))).backward()
    assert_weights(model, trained_alone(range(1))[0])


@on_threads(2)
def test_earlier_views_follow_the_weights(rank, backend):
    model = DistributedDataParallel(Net(rank))
    views = model.module.state_dict()
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    train(model, zero, range(2))
    for name, weight in model.module.state_dict().items():
        assert torch.equal(views[name], weight)


@pytest.mark.parametrize("shards", [False, True])
@on_threads(2)
def test_it_can_be_fused_for_a_while(rank, shards):
    model, zero = sharded(costep.optim.AdamW)
    train(model, zero, [0])
    model.fuse_optimizer(zero, shard_gradients=shards)
    train(model, zero, [1])
    model.unfuse_optimizer(zero)
    train(model, zero, [2])
    assert zero.state[model.module.mix]["exp_avg"].numel() < 17 * 17 * 0.6
    assert_weights(model, trained_alone(range(3))[0])


@on_threads(3)
def test_a_ranks_own_state_can_be_edited(rank, backend, kind):
    def run(net, optimizer, state, data):
        train(net, optimizer, range(2), data)
        for each in state().values():
            each["exp_avg"].mul_(3)
            each["exp_avg_sq"] = each["exp_avg_sq"] + 1
        train(net, optimizer, range(2, 4), data)
        state().clear()
        train(net, optimizer, range(4, 6), data)

    model, zero = sharded(kind)
    run(model, zero, lambda: zero.optim.state, share)
    expected, alone = trained_alone([])
    run(expected, alone, lambda: alone.state, batch)
    assert_weights(model, expected)


@on_threads(2)
def test_mistakes_are_named(rank, kind):
    with pytest.raises(UsageError, match=r"rank 1 has 'parameter 0', Float\[2"):
        ZeroRedundancyOptimizer([torch.ones(1 + rank)], kind)
    with pytest.raises(UsageError, match="overlap_with_ddp"):
        ZeroRedundancyOptimizer([torch.ones(1)], kind, overlap_with_ddp=True)
    params = [torch.ones(40), torch.ones(40)]
    zero = ZeroRedundancyOptimizer(params, kind)
    with pytest.raises(UsageError, match="no rank 2"):
        zero.consolidate_state_dict(2)
    if kind is torch.optim.AdamW:
        params[rank].grad = torch.ones(40)
        with pytest.raises(UsageError, match="different parameters"):
            zero.step()


@on_threads(2)
def test_a_kept_part_of_the_state_outlasts_a_consolidation(rank):
    model, _ = wrapped("averaged")
    zero = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, lr=0.01
    )
    train(model, zero, range(1))
    kept = zero.optim.state[model.module.mix]["exp_avg"]
    zero.consolidate_state_dict(0)
    train(model, zero, [1])
    kept.zero_()
    zero.consolidate_state_dict(None)
    assert not zero.optim.state[model.module.mix]["exp_avg"].any()

"""Mistakes raise, name their remedy, and change nothing."""

from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import costep
from costep import DistributedDataParallel, UsageError
from tests.parallel.support import (
    Net,
    assert_weights,
    loss_of,
    on_threads,
    share,
    train,
    trained_alone,
    wrapped,
)


def halving_hook(state, bucket):
    bucket.buffer().div_(2)
    return default_hooks.allreduce_hook(state, bucket)


@on_threads(3)
def test_ranks_with_different_models_are_told_where(rank):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 4 if rank == 2 else 3))
    with pytest.raises(UsageError, match=r"rank 2 has .*'1.weight'.*\[4, 2\]"):
        DistributedDataParallel(net)


@pytest.mark.parametrize("mode", ["averaged", "fused", "sharded"])
def test_uneven_inputs_without_join(mode):
    def run(rank):
        model, optimizer = wrapped(mode)
        train(model, optimizer, range(1 + rank))

    with pytest.raises(costep.CommError, match=r"under its join\(\)"):
        costep.spawn(run, 2, threads=True, timeout=timedelta(seconds=2))


@on_threads(2)
def test_what_cannot_be_fused(rank):
    model, optimizer = wrapped("averaged")
    with pytest.raises(UsageError, match=r"not torch\.optim\.sgd\.SGD"):
        model.fuse_optimizer(torch.optim.SGD(model.parameters()))
    with pytest.raises(UsageError, match="not fused"):
        model.unfuse_optimizer(optimizer)
    model.register_comm_hook(None, halving_hook)
    with pytest.raises(UsageError, match="bf16_compress_hook"):
        model.fuse_optimizer(optimizer, shard_gradients=True)

    model, optimizer = wrapped("sharded")
    with pytest.raises(UsageError, match="bf16_compress_hook"):
        model.register_comm_hook(None, halving_hook)
    with pytest.raises(UsageError, match="fused with"):
        optimizer.add_param_group({"params": torch.ones(1)})
    train(model, optimizer, range(1))
    assert_weights(model, trained_alone(range(1))[0])


@on_threads(2)
def test_ranks_that_would_reduce_differently(rank):
    model, _ = wrapped("averaged")
    if rank == 1:
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    with pytest.raises(
        RuntimeError, match="rank 1 has compression to BFloat16"
    ):
        loss_of(model(share(0))).backward()


@pytest.mark.parametrize(
    ("result", "message"),
    [(None, "must return a torch.futures"), (torch.ones(1), "bucket's shape")],
)
@on_threads(1)
def test_a_hook_with_a_wrong_result(rank, result, message):
    def hook(state, bucket):
        future = torch.futures.Future()
        future.set_result(result)
        return None if result is None else future

    model, _ = wrapped("averaged")
    model.register_comm_hook(None, hook)
    with pytest.raises((TypeError, UsageError), match=message):
        loss_of(model(share(0))).backward()


@on_threads(2)
def test_parameters_that_would_escape_the_averaging(rank):
    model, _ = wrapped("sharded")
    model.module.last = nn.Linear(17, 3).double()
    with pytest.raises(UsageError, match=r"sharded.* has left the model"):
        model(share(0))

    model, _ = wrapped("averaged")
    model.module.frozen.requires_grad_()
    with pytest.raises(UsageError, match="has been unfrozen"):
        loss_of(model.module(share(0))).backward()

    model = DistributedDataParallel(Net(0))
    model.module.mix.register_post_accumulate_grad_hook(
        lambda param: setattr(param, "grad", None)
    )
    with pytest.raises(RuntimeError, match="took the gradient of 'mix'"):
        loss_of(model(share(0))).backward()


@on_threads(1)
def test_models_that_cannot_be_wrapped(rank):
    net, outside = Net(0), torch.ones(1, requires_grad=True)
    handle = costep.optim.apply_optimizer_in_backward(
        torch.optim.SGD, [net.gain, outside], {"lr": 1}
    )
    for module, options, message in [
        (nn.LazyLinear(2), {}, "not initialised"),
        (nn.ReLU(), {}, "no parameter"),
        (nn.Linear(1, 1, device="meta"), {}, "'weight' is a Meta"),
        (nn.Linear(1, 1), {"device_ids": [0]}, "device_ids"),
        (nn.Linear(1, 1), {"bucket_cap_mb": -1}, "bucket_cap_mb"),
        (net, {}, "parameter 1 is not one that the wrapped model trains"),
    ]:
        with pytest.raises(UsageError, match=message):
            DistributedDataParallel(module, **options)
    outside.sum().backward()
    assert outside.item() == 0
    handle.remove()


@on_threads(1)
def test_two_wrappers_of_one_trunk(rank):
    trunk = nn.Linear(2, 2)
    first = DistributedDataParallel(nn.Sequential(trunk, nn.Linear(2, 1)))
    with pytest.raises(UsageError, match="a module that holds both"):
        DistributedDataParallel(nn.Sequential(trunk, nn.Linear(2, 1)))
    first(torch.ones(2)).backward()
    assert trunk.weight.grad is not None


@on_threads(1)
def test_a_wrapper_is_not_wrapped(rank):
    model, optimizer = wrapped()
    with pytest.raises(UsageError, match=r"wrap its \.module"):
        costep.DistributedDataParallel(model)
    train(model, optimizer, range(1))

"""Data parallelism inside a distributed autograd context."""

import pytest
import torch
import torch.distributed as dist

import costep
from costep import autograd, rpc
from costep.optim import DistributedOptimizer
from tests.parallel.support import Net, assert_weights, batch, loss_of, share
from tests.rpc.workers import init, run_job


def train_beside_one_process(rank, size):
    dist.init_process_group("costep", rank=rank, world_size=size)
    init(rank, size)
    for views in (False, True):
        model = costep.DistributedDataParallel(
            Net(rank), bucket_cap_mb=0.002, gradient_as_bucket_view=views
        )
        params = [rpc.RRef(param) for param in model.parameters()]
        optimizer = DistributedOptimizer(torch.optim.AdamW, params, lr=0.01)
        expected = Net(0)
        alone = torch.optim.AdamW(expected.parameters(), lr=0.01)
        for step in range(3):
            x, whole = (t.requires_grad_() for t in (share(step), batch(step)))
            with autograd.context() as context_id:
                below = rpc.rpc_sync(1 - rank, torch.sin, (x,))
                above = rpc.rpc_sync(1 - rank, torch.sin, (model(below),))
                autograd.backward(context_id, [loss_of(above)])
                optimizer.step(context_id)
                x_grad = autograd.get_gradients(context_id)[x]
            loss_of(expected(whole.sin()).sin()).backward()
            alone.step()
            alone.zero_grad()
            torch.testing.assert_close(x_grad, 2 * whole.grad.chunk(2)[rank])
        assert all(param.grad is None for param in model.parameters())
        assert_weights(model, expected)

    model.fuse_optimizer(
        costep.optim.SGD(model.parameters()), shard_gradients=True
    )
    with (
        autograd.context() as context_id,
        pytest.raises(costep.UsageError, match="a fused optimizer"),
    ):
        autograd.backward(context_id, [model(share(0)).sum()])
    rpc.shutdown()
    dist.destroy_process_group()
    return True


def test_a_replicated_model_between_remote_calls():
    assert run_job(train_beside_one_process, 2) == [True, True]

"""Clipping where each rank holds only a part of the model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import costep
from costep.optim import SGD


def with_gradient(number):
    param = nn.Parameter(torch.arange(5.0).add(number).sin())
    param.grad = torch.arange(5.0).add(number).cos() * (number + 1)
    return param


def in_one_process(count):
    params = [with_gradient(number) for number in range(count)]
    norm = nn.utils.clip_grad_norm_(params, 0.5)
    torch.optim.SGD(params, lr=1).step()
    return params, norm.item()


@pytest.mark.parametrize("call", ["step", "apply_gradients"])
def test_the_stages_of_a_pipeline_clip_by_the_whole_norm(call):
    expected, norm = in_one_process(3)

    def work(rank):
        param = with_gradient(rank)
        optimizer = SGD([param], lr=1, max_grad_norm=0.5)
        optimizer.grad_norm_group = dist.group.WORLD
        if call == "step":
            optimizer.step()
        else:
            optimizer.apply_gradients([param.grad])
        assert optimizer.grad_norm == pytest.approx(norm)
        assert_close(param, expected[rank])

    costep.spawn(work, 3, threads=True)


def test_ignored_parameters_add_up_and_replicas_count_once():
    expected, _ = in_one_process(3)

    def work(rank):
        model = nn.ParameterList([with_gradient(rank), with_gradient(2)])
        wrapper = nn.parallel.DistributedDataParallel
        wrapper._set_params_and_buffers_to_ignore_for_model(model, ["0"])
        optimizer = SGD(model.parameters(), lr=1, max_grad_norm=0.5)
        with pytest.raises(costep.UsageError, match="grad_norm_group"):
            optimizer.step()
        optimizer.grad_norm_group = dist.group.WORLD
        optimizer.step()
        assert_close(list(model), [expected[rank], expected[2]])

    costep.spawn(work, 2, threads=True)


def test_an_overflow_in_one_part_skips_the_step_of_all():
    expected, _ = in_one_process(2)

    def work(rank):
        param = with_gradient(rank)
        optimizer = SGD([param], lr=1, max_grad_norm=0.5, master_weights=True)
        optimizer.grad_norm_group = dist.group.WORLD
        grad, scaler = param.grad, torch.amp.GradScaler("cpu")
        for factor in (torch.inf if rank else 1, 1):
            optimizer.zero_grad()
            scaler.scale((param * grad).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert_close(param, expected[rank])

    costep.spawn(work, 2, threads=True)


def train_with_fsdp(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    for use_orig_params in (False, True):
        torch.manual_seed(0)
        model, x = nn.Linear(5, 3), torch.randn(2, 4, 5)
        model(x).square().mean().backward()
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        model.zero_grad()
        sharded = FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            use_orig_params=use_orig_params,
        )
        optimizer = SGD(sharded.parameters(), max_grad_norm=0.1)
        sharded(x[rank]).square().mean().backward()
        with pytest.raises(costep.UsageError, match="FSDP shards it"):
            optimizer.step()
        optimizer.grad_norm_group = sharded.process_group
        optimizer.step()
        assert optimizer.grad_norm == pytest.approx(norm.item())


def test_the_shards_of_fsdp_add_up():
    costep.spawn(train_with_fsdp, 2)

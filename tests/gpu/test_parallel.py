"""What data parallelism does only on a GPU; tests/parallel runs there too."""

import gc

import pytest
import torch
import torch.distributed as dist

import costep
from tests.devices import sim
from tests.gpu.support import ROUTES, needs_sim, on_route
from tests.parallel.support import (
    Net,
    assert_weights,
    batch,
    loss_of,
    share,
    train,
    trained_alone,
    wrapped,
)

modes = pytest.mark.parametrize(
    "mode", ["averaged", "fused", "sharded", "in_backward"]
)


@modes
@pytest.mark.parametrize("route", ROUTES)
def test_the_kernels_train_on_any_stream_as_one_process_does(route, mode):
    def run(net, optimizer, data):
        for step in range(4):
            loss_of(net(data(step), use_spare=step != 2)).backward()
            optimizer.step()
            optimizer.zero_grad()

    def compare(rank, group):
        model, optimizer = wrapped(mode, process_group=group)
        run(model, optimizer, share)
        expected, alone = trained_alone([])
        run(expected, alone, batch)
        assert_weights(model, expected)

    on_route(route, compare, size=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("route", ROUTES)
def test_one_element_that_differs_is_found_within_200_steps(route, dtype):
    def run(model, optimizer, steps):
        for _ in range(steps):
            model.module.weight.sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    def part(rank, group):
        net = torch.nn.Linear(6, 9, dtype=dtype)
        model = costep.DistributedDataParallel(net, process_group=group)
        optimizer = costep.optim.SGD(model.parameters())
        run(model, optimizer, 110)
        net.bias.data[-1] *= 1 + rank * torch.finfo(dtype).eps
        with pytest.raises(costep.UsageError, match="replicas differ: 'bias'"):
            run(model, optimizer, 200)

    on_route(route, part, size=2)


@needs_sim
@pytest.mark.parametrize(
    ("mode", "calls"),
    [
        ("averaged", {"allreduce avg"}),
        ("fused", {"allreduce avg"}),
        ("sharded", {"reduce_scatter avg", "allgather"}),
        ("in_backward", {"reduce_scatter avg", "allgather"}),
    ],
)
def test_a_step_over_nccl_never_waits_for_the_gpu(mode, calls):
    def watch(rank, group):
        model, optimizer = wrapped(mode, process_group=group)
        train(model, optimizer, range(2))
        loss = loss_of(model(share(2)))
        sim.take_nccl_calls()
        waits = sim.host_wait_count()
        loss.backward()
        optimizer.step()
        assert sim.host_wait_count() == waits
        assert set(sim.take_nccl_calls()) == calls

    on_route("nccl", watch, size=2)


@needs_sim
def test_a_communicator_that_nobody_else_holds_is_shut_down():
    def drop(rank, group):
        model, optimizer = wrapped(process_group=group)
        train(model, optimizer, range(1))
        gc.collect()
        before = sim.nccl_shutdown_count()
        del model, optimizer
        gc.collect()
        assert sim.nccl_shutdown_count() == before + 1

    on_route("nccl", drop, size=1)


def train_in_a_process(rank):
    torch.cuda.set_device(rank)
    group = dist.new_group(backend="cpu:costep,cuda:nccl")
    with torch.device("cuda", rank):
        model, optimizer = wrapped("in_backward", process_group=group)
        train(model, optimizer, range(3))
        assert_weights(model, trained_alone(range(3))[0])


def test_processes_train_over_nccl_and_exit():
    costep.spawn(train_in_a_process, min(2, torch.accelerator.device_count()))


class Split(Net):
    """Its last layer is on the CPU."""

    def __init__(self, seed):
        super().__init__(seed)
        self.last.cpu()
        self.last.register_forward_pre_hook(lambda _, x: x[0].cpu())
        self.last.register_forward_hook(lambda _, x, y: y.to(self.gain.device))


@pytest.mark.parametrize("route", ["pinned", "nccl"])
def test_a_fused_step_clips_a_model_on_the_cpu_and_a_gpu(route):
    def compare(rank, group):
        model = costep.DistributedDataParallel(Split(rank), process_group=group)
        optimizer = costep.optim.SGD(model.parameters(), 1, max_grad_norm=0.05)
        model.fuse_optimizer(optimizer, shard_gradients=True)
        train(model, optimizer, range(3))
        expected = Split(0)
        alone = torch.optim.SGD(expected.parameters(), 1)
        for step in range(3):
            loss_of(expected(batch(step))).backward()
            torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.05)
            alone.step()
            alone.zero_grad()
        assert_weights(model, expected)

    on_route(route, compare, size=2)

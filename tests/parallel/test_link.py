"""Buckets, and the graphs of torch.compile, where gradients cross a link."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import costep
from tests.comm.jobs import on_ranks
from tests.parallel.support import (
    assert_weights,
    loss_of,
    on_threads,
    share,
    train,
    trained_alone,
    wrapped,
)

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _link(monkeypatch):
    monkeypatch.setenv("COSTEP_BACKEND", "gloo")


def deep(layers=8, width=512):
    """Each layer of the default width takes 1 MiB."""
    torch.manual_seed(0)
    linear = (nn.Linear(width, width, bias=False) for _ in range(layers))
    return nn.Sequential(*(m for layer in linear for m in (layer, nn.Tanh())))


def rows(step, rank, width=512):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randn(4, width, generator=generator)


def bucket_sizes(**options):
    """In MiB, in the order in which a hook gets them."""
    sizes = []

    def note(_, bucket):
        sizes.append(bucket.buffer().nbytes / MIB)
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    model = costep.DistributedDataParallel(deep(40), **options)
    model.register_comm_hook(None, note)
    loss_of(model(rows(0, 0))).backward()
    return sizes


@on_threads(2)
def test_the_first_and_the_last_bucket_are_small(rank):
    sizes = bucket_sizes()
    assert (sizes[0], sizes[-1], max(sizes), sum(sizes)) == (1, 1, 3, 40)


@on_threads(2)
def test_a_size_that_is_given_is_kept(rank):
    assert bucket_sizes(bucket_cap_mb=16) == [16, 16, 8]


@on_threads(3)
def test_the_buckets_do_not_change_a_bit(rank):
    ends = []
    for size in (None, 0, 2.5, 25):
        model = costep.DistributedDataParallel(deep(), bucket_cap_mb=size)
        optimizer = costep.optim.AdamW(model.parameters())
        train(model, optimizer, range(3), lambda step: rows(step, rank))
        ends.append(model.state_dict())
    torch.testing.assert_close(ends[1:], ends[:1] * 3, rtol=0, atol=0)


@on_threads(2)
def test_a_hook_can_follow_a_pass_that_has_failed(rank):
    net, whole = deep(), deep()
    model = costep.DistributedDataParallel(net)
    loss_of(model(rows(0, rank))).backward()
    with (
        net[4].weight.register_hook(lambda _: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        loss_of(model(rows(1, rank))).backward()
    model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    model.zero_grad()
    loss_of(model(rows(2, rank))).backward()
    loss_of(whole(torch.cat([rows(2, 0), rows(2, 1)]))).backward()
    actual, expected = net[0].weight.grad, whole[0].weight.grad
    assert (actual - expected).norm() < 0.01 * expected.norm()


def a_compiled_wrapper_sends_during_backward(rank):
    graphs, events = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    net, whole = deep(), deep()
    compiled = torch.compile(
        costep.DistributedDataParallel(net), backend=backend
    )
    net[-2].weight.register_post_accumulate_grad_hook(
        lambda _: events.append("the last layer has its gradient")
    )
    x = rows(0, rank).requires_grad_()
    x.register_hook(lambda _: events.append("backward reaches the input"))
    loss_of(compiled(x)).backward()
    loss_of(whole(torch.cat([rows(0, 0), rows(0, 1)]))).backward()
    assert len(graphs) == 8
    assert events[0] == "the last layer has its gradient"
    torch.testing.assert_close(
        [p.grad for p in net.parameters()], [p.grad for p in whole.parameters()]
    )
    assert nn.parallel.DistributedDataParallel._active_ddp_module is None


def train_with_compiled_autograd(mode, optimize_ddp):
    torch._dynamo.reset()
    model, optimizer = wrapped(mode)
    parts = 1 if mode == "in_backward" else 2
    patch = {"compiled_autograd": True, "optimize_ddp": optimize_ddp}
    with torch._dynamo.config.patch(patch):

        @torch.compile(backend="eager")
        def both_passes(x):
            (loss_of(model(x)) / parts).backward()

        for step in range(3):
            for part, x in enumerate(share(step).chunk(parts), 1):
                quiet = part < parts
                with model.no_sync() if quiet else contextlib.nullcontext():
                    both_passes(x)
            optimizer.step()
            optimizer.zero_grad()
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"] > 0
    assert_weights(model, trained_alone(range(3))[0])


def compiled_autograd_trains_as_one_process(rank):
    for mode in ("averaged", "fused", "sharded", "in_backward"):
        train_with_compiled_autograd(mode, "python_reducer")
    train_with_compiled_autograd("fused", True)


def compiled_autograd_updates_in_backward(rank):
    torch._dynamo.reset()
    net = deep(2, 8)
    twin = copy.deepcopy(net)
    costep.optim.apply_optimizer_in_backward(
        costep.optim.SGD, net.parameters(), {"lr": 0.1}
    )
    with torch._dynamo.config.patch(compiled_autograd=True):
        run = torch.compile(
            lambda x: loss_of(net(x)).backward(), backend="eager"
        )
        for step in range(2):
            run(rows(step, 0, 8))
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    train(twin, optimizer, range(2), lambda step: rows(step, 0, 8))
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    dist.barrier()


def test_under_torch_compile():
    on_ranks(
        2,
        False,
        a_compiled_wrapper_sends_during_backward,
        compiled_autograd_trains_as_one_process,
        compiled_autograd_updates_in_backward,
    )

"""Collectives on a GPU's tensors, against the same calls on the CPU's."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import costep
from costep import functional as F
from tests.comm.test_backend import every_call
from tests.devices import DEVICE, sim
from tests.gpu.support import ROUTES, needs_sim, on_route, own_stream

routes = pytest.mark.parametrize("route", ROUTES)


def differentiable(x, rank, group):
    size, root = group.size(), group.size() - 1
    uneven = [x[:r] for r in range(size)]
    return [
        F.all_reduce(x.t(), "avg", group),
        F.all_reduce(x, dist._make_nccl_premul_sum(rank + 0.5), group),
        F.all_reduce(torch.complex(x, -x), "sum", group).abs(),
        F.all_reduce(x, "max", group),
        F.all_gather_single(x, 1, group),
        *F.all_gather(x[:rank], group),
        F.reduce_scatter_single(x, "avg", 0, group),
        F.reduce_scatter(uneven, "sum", group),
        *F.all_to_all(uneven, group),
        F.broadcast(x, root, group),
        F.reduce(x, root, "avg", group),
        *F.gather(x, root, group),
        F.scatter(uneven[::-1] if rank == root else None, root, group),
    ]


@routes
def test_results_and_gradients_equal_those_on_the_cpu(route):
    def outcome(rank, group, device):
        x = torch.arange(24.0, device=device).mul(rank + 2).cos().view(6, 4)
        outputs = differentiable(x.requires_grad_(), rank, group)
        sum((y + i).sin().sum() for i, y in enumerate(outputs)).backward()
        assert all(y.device == x.device for y in outputs)
        return outputs, x.grad

    def compare(rank, group):
        expected = outcome(rank, dist.group.WORLD, "cpu")
        for device in (DEVICE, "cpu"):
            actual = outcome(rank, group, device)
            assert_close(actual, expected, check_device=False)

    on_route(route, compare)


@routes
def test_reductions_that_nccl_lacks_pass_through_the_host(route):
    def compare(rank, group):
        for dtype, op in [
            (torch.int32, "bxor"),
            (torch.int16, "sum"),
            (torch.bool, "max"),
        ]:
            x = (torch.arange(9) * (rank + 2) % 5).to(dtype)
            expected = F.all_reduce(x.cpu(), op)
            assert_close(F.all_reduce(x, op, group).cpu(), expected)

    on_route(route, compare)


@needs_sim
@pytest.mark.parametrize("route", ["nccl", "costep+nccl"])
def test_nccl_averages_in_one_call_while_the_host_goes_on(route):
    def average(rank, group):
        x = torch.full((6,), float(rank))
        sim.take_nccl_calls()
        waits = sim.host_wait_count()
        whole = F.all_reduce(x, "avg", group)
        part = F.reduce_scatter_single(x, "avg", 0, group)
        assert sim.host_wait_count() == waits
        assert sim.take_nccl_calls() == ["allreduce avg", "reduce_scatter avg"]
        assert whole.tolist() + part.tolist() == [1.0] * 8

    on_route(route, average)


def test_debug_mode_names_a_mismatch_before_nccl_hangs(monkeypatch):
    monkeypatch.setenv("COSTEP_DEBUG", "1")

    def mismatched(rank, group):
        if group.size() > 1:
            with pytest.raises(costep.CommError, match=r"3 elements .* has 4"):
                F.all_reduce(torch.ones(3 + rank), group=group)

    on_route("costep+nccl", mismatched, size=2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("asynchronous", [False, True])
def test_every_call_of_torch_distributed(asynchronous):
    def compare(rank, group):
        with torch.device("cpu"):
            expected = every_call(group, False, sparse=not sim)
        actual = every_call(group, asynchronous, sparse=not sim)
        assert_close(actual, expected, rtol=0, atol=0, check_device=False)

    on_route("pinned", compare)


def test_asynchronous_calls_order_every_stream_that_meets_them():
    def body(rank, group):
        def launch():
            x = torch.ones(5) * rank
            return x, dist.all_reduce(x, async_op=True)

        x, work = launch()
        with own_stream():
            work.wait()
            assert x.tolist() == [3] * 5
        x, work = launch()
        doubled = work.get_future().then(lambda done: done.value()[0] * 2)
        assert doubled.wait().tolist() == [6] * 5
        x, _ = launch()
        dist.all_reduce(x)  # comes after the call that nobody waited for
        assert x.tolist() == [9] * 5
        launch()  # its memory is freed while the side stream writes it
        dist.barrier()

    on_route("pinned", body)


def test_the_tensors_of_a_call_share_a_device():
    def mixed(rank, group):
        with pytest.raises(costep.UsageError, match="on one device"):
            dist.all_gather([torch.ones(2)], torch.ones(2, device="cpu"))

    on_route("pinned", mixed, size=1)


@needs_sim
def test_the_simulated_gpu_notices_mistakes():
    x = torch.ones(3)
    with torch.Stream(DEVICE):
        x.add_(1)
    assert "could still write" in sim.take_faults()[0]
    del x
    assert "were freed" in sim.take_faults()[0]
    early = torch.ones(3).to("cpu", non_blocking=True)
    assert early.tolist() != [1] * 3
    torch.accelerator.current_stream().synchronize()
    assert early.tolist() == [1] * 3

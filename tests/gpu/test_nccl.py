"""What costep does about NCCL's rounding, ordering and shutdown."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import costep
from costep import functional as F
from tests.devices import DEVICE, sim
from tests.gpu.support import ROUTES, needs_sim, on_route

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def values(dtype):
    return (torch.arange(1001.0).sin() * torch.logspace(-7, 2, 1001)).to(dtype)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("size", [3, 7])
def test_equal_weights_stay_as_they_are(route, size):
    def average(rank, group):
        for dtype in DTYPES:
            same = values(dtype)
            params = [same.clone(), same.view(7, 143).t().clone(), same + rank]
            for param in params:
                param.requires_grad_()
            costep.averaging.average_parameters(params, group)
            assert torch.equal(params[0].cpu(), same.cpu())
            assert torch.equal(params[1].t().flatten().cpu(), same.cpu())
            terms = [(same + r).cpu().double() for r in range(group.size())]
            assert_close(params[2].cpu(), torch.stack(terms).mean(0).to(dtype))

    on_route(route, average, size)


def test_an_average_in_half_precision_has_no_bias():
    def average(rank, group):
        x = torch.arange(6000.0).sin().add(2 + rank).bfloat16()
        exact = F.all_reduce(x.float(), "avg", group).cpu()
        before = x.clone()
        for mean in (
            F.all_reduce(x, "avg", group),
            F.all_gather_single(
                F.reduce_scatter_single(x, "avg", 0, group), 0, group
            ),
            F.broadcast(F.reduce(x, 0, "avg", group), 0, group),
        ):
            assert (mean.cpu() / exact).mean() == pytest.approx(1, abs=2e-4)
        assert torch.equal(x.cpu(), before.cpu())

    on_route("nccl", average)


class Branches(nn.Module):
    """Rank 1 leaves out a layer, whose bucket is ready before a collective."""

    def __init__(self, group, raw):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.group, self.raw = group, raw

    def forward(self, x, skips):
        x = self.layers[1](self.layers[0](x))
        if self.raw:
            x.register_hook(
                lambda g: dist.all_reduce(g.clone(), group=self.group)
            )
        else:
            x = F.all_reduce(x, group=self.group)
        return self.layers[3](x if skips else self.layers[2](x))


@pytest.mark.parametrize("raw", [False, True])
def test_collectives_in_backward_keep_one_order(raw):
    def train(rank, group):
        net = Branches(group, raw)
        model = costep.DistributedDataParallel(
            net, process_group=group, bucket_cap_mb=0
        )
        for step in range(3):
            model.zero_grad()
            model(torch.ones(4), rank == 1 and step > 0).sum().backward()
        return [param.grad.cpu() for param in net.parameters()]

    results = on_route("nccl", train, size=2)
    assert_close(results[0], results[-1], rtol=0, atol=0)


@needs_sim
def test_control_tensors_go_to_the_models_gpu():
    def train(rank):
        group = dist.new_group(backend="simulated")
        device = torch.device(DEVICE, rank)  # and the current one stays 0
        net = nn.Linear(2, 2, device=device)
        model = costep.DistributedDataParallel(net, [rank], process_group=group)
        model(torch.ones(2, device=device)).sum().backward()
        costep.averaging.PeriodicModelAverager(1, 0, group).synchronize(
            net.parameters()
        )
        return net.bias.grad.tolist()

    assert costep.spawn(train, 2, threads=True) == [[1, 1]] * 2


@needs_sim
@pytest.mark.parametrize("leavers", [1, 2])
def test_a_rank_that_leaves_alone_aborts_its_communicators(leavers):
    def leave(rank, group):
        model = costep.DistributedDataParallel(
            nn.Linear(2, 2), process_group=group
        )
        before = sim.nccl_abort_count(), sim.nccl_shutdown_count()
        if rank < leavers:
            del model
        ended = sim.nccl_abort_count(), sim.nccl_shutdown_count()
        dist.barrier()
        return ended[0] - before[0], ended[1] - before[1]

    expected = [(0, 1)] * 2 if leavers == 2 else [(1, 0), (0, 0)]
    assert on_route("nccl", leave, size=2) == expected


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_sharded_step_makes_its_views_once(in_backward):
    class Views(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            cuts = ("as_strided", "slice", "narrow", "split_with_sizes")
            self.count += operation.__name__.split(".")[0] in cuts
            return operation(*args, **(kwargs or {}))

    def views(layers, rank, group):
        net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
        model = costep.DistributedDataParallel(
            net, process_group=group, gradient_as_bucket_view=True
        )
        optimizer = costep.optim.AdamW(model.parameters())
        model.fuse_optimizer(optimizer, in_backward, shard_gradients=True)
        for _ in range(4):
            loss = model(torch.ones(2, 8)).sum()
            with Views() as made:
                loss.backward()
                optimizer.step()
            optimizer.zero_grad()
        return made.count

    def compare(rank, group):
        assert views(3, rank, group) == views(12, rank, group)

    on_route("nccl", compare, size=2)

"""A model with every kind of parameter, and ways to run and compare ranks."""

import inspect
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import costep

ROWS = 12  # divides among 1 to 4 ranks


class Net(nn.Module):
    """Has tied, frozen, transposed, empty and scalar weights, and a layer that
    only some calls use."""

    def __init__(self, seed, sparse=False, mixed=False, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        with torch.device("cpu"):  # thread ranks share a GPU's generator
            self._build(seed, sparse, mixed)
        self.to(torch.get_default_device())

    def _build(self, seed, sparse, mixed):
        torch.manual_seed(seed)
        self.last = nn.Linear(17, 3)  # out of order, for the buckets to learn
        self.table = nn.Embedding(20, 6, sparse=sparse)
        self.conv = nn.Conv2d(2, 2, 2)
        self.first = nn.Linear(6, 17)
        self.middle = nn.Linear(17, 17)
        self.again = nn.Linear(17, 17)
        self.again.weight = self.middle.weight
        self.spare = nn.Linear(17, 17)
        self.mix = nn.Parameter(torch.randn(17, 17).t() / 4)
        self.gain = nn.Parameter(torch.rand(()) + 1)
        self.empty = nn.Parameter(torch.zeros(0))
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.double().conv.to(memory_format=torch.channels_last)
        if mixed:
            self.first.float()

    def _run(self, layer, x):
        if self.reentrant is None:
            return layer(x).tanh()
        return checkpoint(
            lambda y: layer(y).tanh(), x, use_reentrant=self.reentrant
        )

    def forward(self, x, use_spare=True):
        rows = (x[:, 0].abs() * 7).long() % 20
        picture = self.conv(x.repeat(1, 2).view(-1, 2, 2, 3)).flatten(1)
        x = x + self.table(rows) + picture.mean(1, keepdim=True)
        x = self.first(x.to(self.first.weight.dtype)).double().tanh()
        x = self._run(self.again, self._run(self.middle, x) @ self.mix)
        if use_spare:
            x = self.spare(x).tanh()
        return self.last(x) * self.gain + self.frozen + self.empty.sum()


class PythonAdamW(torch.optim.AdamW):
    """A class that costep has no rule for."""


def batch(step):
    generator = torch.Generator().manual_seed(step)
    rows = torch.randn(
        ROWS, 6, dtype=torch.double, generator=generator, device="cpu"
    )
    return rows.to(torch.get_default_device())


def share(step, rank=None, size=None):
    """One rank's rows of a batch; by default this rank's."""
    if rank is None:
        rank, size = dist.get_rank(), dist.get_world_size()
    return batch(step).chunk(size)[rank]


def loss_of(output):
    return (output - 0.5).square().mean()


def train(model, optimizer, steps, data=share):
    for step in steps:
        loss_of(model(data(step))).backward()
        optimizer.step()
        optimizer.zero_grad()


def trained_alone(steps, make=torch.optim.AdamW, **options):
    """One process on the whole batch, with PyTorch's optimizer."""
    net = Net(0)
    optimizer = make(net.parameters(), lr=0.01, **options)
    train(net, optimizer, steps, batch)
    return net, optimizer


def wrapped(mode="fused", optimizer_options=None, **options):
    """A model with several buckets, whose ranks start apart, and its AdamW."""
    options = {"bucket_cap_mb": 0.002} | options
    model = costep.DistributedDataParallel(Net(dist.get_rank()), **options)
    optimizer = costep.optim.AdamW(
        model.parameters(), lr=0.01, **optimizer_options or {}
    )
    if mode != "averaged":
        model.fuse_optimizer(
            optimizer, mode == "in_backward", shard_gradients=mode == "sharded"
        )
    return model, optimizer


def assert_replicas_identical(model):
    for name, own in model.state_dict().items():
        roots = own.clone()
        dist.broadcast(roots, 0)
        assert torch.equal(own, roots), name


def assert_weights(model, expected, tolerance=1e-10):
    torch.testing.assert_close(
        getattr(model, "module", model).state_dict(),
        expected.state_dict(),
        rtol=0,
        atol=tolerance,
    )
    assert_replicas_identical(model)


def on_threads(size):
    """Makes the decorated test run as each of `size` thread ranks."""

    def decorate(test):
        def run(**arguments):
            costep.spawn(
                lambda rank: test(rank, **arguments),
                size,
                threads=True,
                timeout=timedelta(seconds=60),
            )

        signature = inspect.signature(test)
        run.__signature__ = signature.replace(
            parameters=list(signature.parameters.values())[1:]
        )
        return run

    return decorate

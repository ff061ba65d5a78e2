"""A model, its training in each placement, and one process to compare with."""

import contextlib
import copy
import resource

import torch
import torch.distributed as dist
from torch import nn

import costep
from costep import checkpoint

MANIFEST = "costep-checkpoint.json"
PENDING = "costep-checkpoint.pending"
OPTIONS = {"lr": 0.05, "weight_decay": 0.1, "amsgrad": True}


class Net(nn.Module):
    """Has tied, frozen and one-element parameters, and a buffer."""

    def __init__(self, seed=0, channels_last=False):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(3, 5, 3)
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.rand(()) + 1)
        self.frozen = nn.Parameter(torch.rand(5), requires_grad=False)
        self.register_buffer("shift", torch.rand(5))
        self.double()
        if channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, x):
        hidden = self.first(self.conv(x).flatten(1).tanh() + self.shift).tanh()
        return self.second(hidden) * self.gain + self.frozen


def groups_of(net):
    params = list(net.parameters())
    return [
        {"params": [p for p in params if p.dim() > 1]},
        {"params": [p for p in params if p.dim() <= 1], "weight_decay": 0.0},
    ]


def loss_of(model, step, rank=0, size=1):
    """On a rank's share of twelve samples."""
    batch = torch.arange(324.0).double().add(324 * step).square().sin()
    own = batch.view(12, 3, 3, 3).chunk(size)[rank]
    return model(own).sub(0.5).square().mean()


class OwnAdamW(torch.optim.AdamW):
    """A class that costep has no rule for."""


class Trainer:
    """One rank's objects, in one of PLACEMENTS, or "torch" on its own."""

    PLACEMENTS = (
        "torch_ddp",
        "averaged",
        "fused",
        "fused_sharded",
        "fused_in_backward",
        "zero_by_element",
        "zero_by_tensor",
    )

    def __init__(self, placement, seed=0, channels_last=False, **options):
        self.net = self.model = Net(seed, channels_last)
        groups, options = groups_of(self.net), OPTIONS | options
        self.rank, self.size = 0, 1
        if placement in self.PLACEMENTS:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self.model = (
                nn.parallel.DistributedDataParallel(self.net)
                if placement == "torch_ddp"
                else costep.DistributedDataParallel(self.net)
            )
        if placement.startswith("torch"):
            self.optimizer = torch.optim.AdamW(groups, **options)
        elif placement.startswith("zero"):
            kind = OwnAdamW if "tensor" in placement else torch.optim.AdamW
            zero = costep.optim.ZeroRedundancyOptimizer
            self.optimizer = zero(groups, kind, **options)
        else:
            self.optimizer = costep.optim.AdamW(groups, **options)
        if placement.startswith("fused"):
            self.model.fuse_optimizer(
                self.optimizer, "backward" in placement, "sharded" in placement
            )
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(
            self.optimizer, [2, 4], 0.5
        )
        self.state = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "step": 0,
        }

    def train(self, steps):
        for _ in range(steps):
            step = self.state["step"]
            loss_of(self.model, step, self.rank, self.size).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.state["step"] += 1
        return self

    def save(self, directory):
        checkpoint.save(self.state, directory)
        return self

    def load(self, directory):
        checkpoint.load(self.state, directory)
        return self

    def weights(self):
        return copy.deepcopy(self.net.state_dict())


def on_ranks(size, function):
    return costep.spawn(function, size, threads=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)


def listing(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@contextlib.contextmanager
def file_size_limit(limit):
    old = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)

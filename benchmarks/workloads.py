"""The models, and the ways to train them, that benchmarks compare."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import lookup_backend
from torch.nn.parallel import DistributedDataParallel

import costep

LR = 1e-6  # keeps the weights, and so the arithmetic, as they start

STRATEGIES = {
    "alone": "forward and backward alone",
    "usual": "DDP as usually written",
    "tuned": "DDP, bucket views and fused AdamW",
    "zero": "DDP, ZeroRedundancyOptimizer",
    "hooked": "DDP, _register_fused_optim",
    "averaged": "costep, imports changed",
    "our_zero": "costep, ZeroRedundancyOptimizer",
    "fused": "costep, fuse_optimizer",
    "sharded": "costep, fuse_optimizer with shard_gradients",
    "in_backward": "costep, fuse_optimizer in backward",
}
OURS = ("averaged", "our_zero", "fused", "sharded", "in_backward")


def build(name: str) -> tuple[nn.Module, torch.Tensor]:
    """A model, and one rank's input."""
    if name == "transformer":
        layer = nn.TransformerEncoderLayer(256, 4, 1024)
        model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        return model, torch.randn(64, 4, 256)
    widths = [1024] * 13 if name == "wide" else [64, 256, 256, 10]
    layers = map(nn.Linear, widths, widths[1:])
    model = nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU())))
    return model, torch.randn(32, widths[0])


@dataclass
class Trainer:
    model: nn.Module
    x: torch.Tensor
    optimizer: torch.optim.Optimizer | None = None

    def step(self) -> None:
        self.model(self.x).square().mean().backward()
        if self.optimizer is not None:
            self.optimizer.step()
        (self.optimizer or self.model).zero_grad()

    def compile(self) -> None:
        """With a back end of its own, so that no two models share graphs."""
        backend = partial(lookup_backend("aot_eager"))
        self.model = cast(nn.Module, torch.compile(self.model, backend=backend))

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.step()


def trainer(
    name: str,
    strategy: str,
    gloo: dist.ProcessGroup,
    bucket_cap_mb: float | None = None,
) -> Trainer:
    """PyTorch's strategies use `gloo`, and costep's the default group."""
    model, x = build(name)
    if strategy == "alone":
        return Trainer(model, x)
    if strategy in OURS:
        model = costep.DistributedDataParallel(
            model,
            bucket_cap_mb=bucket_cap_mb,
            gradient_as_bucket_view=strategy == "our_zero",
        )
        return Trainer(model, x, _our_optimizer(model, strategy))
    model = DistributedDataParallel(
        model,
        process_group=gloo,
        bucket_cap_mb=bucket_cap_mb,
        gradient_as_bucket_view=strategy != "usual",
    )
    return Trainer(model, x, _their_optimizer(model, strategy))


def _our_optimizer(
    model: costep.DistributedDataParallel, strategy: str
) -> torch.optim.Optimizer:
    if strategy == "our_zero":
        return costep.optim.ZeroRedundancyOptimizer(
            model.parameters(), costep.optim.AdamW, lr=LR
        )
    optimizer = costep.optim.AdamW(model.parameters(), LR)
    if strategy != "averaged":
        model.fuse_optimizer(
            optimizer, strategy == "in_backward", strategy == "sharded"
        )
    return optimizer


def _their_optimizer(
    model: DistributedDataParallel, strategy: str
) -> torch.optim.Optimizer | None:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    if strategy == "zero":
        return ZeroRedundancyOptimizer(
            model.parameters(),
            torch.optim.AdamW,
            model.process_group,
            parameters_as_bucket_view=True,
            lr=LR,
            fused=True,
        )
    if strategy == "hooked":
        with warnings.catch_warnings(record=True):  # that it is deprecated
            model._register_fused_optim(torch.optim.AdamW, LR)
        return None
    fused = strategy == "tuned" or None
    return torch.optim.AdamW(model.parameters(), LR, fused=fused)

"""One rank of an elastic job, and what one process makes of the same steps."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import costep
from costep.averaging import (
    DiLoCoAverager,
    PeriodicModelAverager,
    post_local_sgd,
)

MODES = ("plain", "fused", "sharded", "zero", "post_local", "diloco")
SAMPLES, BATCH = 50, 7

# With a linear rule and a period of 1, a mean of replicas is one model.
_LINEAR = {"lr": 0.02, "momentum": 0.8}
_OUTER = {"lr": 0.7, "momentum": 0.5, "nesterov": True}

_generator = torch.Generator().manual_seed(0)
_INPUTS = torch.randn(SAMPLES, 6, dtype=torch.double, generator=_generator)


def network(width: int = 40) -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 2)
    return nn.Sequential(*layers).double()


def _loss(model: nn.Module, indices: torch.Tensor) -> torch.Tensor:
    x = _INPUTS[indices]
    return nn.functional.mse_loss(model(x), x[:, :2].sin())


def build(mode: str, width: int = 40) -> dict[str, Any]:
    model = costep.DistributedDataParallel(network(width))
    optimizer: Any = costep.optim.AdamW(model.parameters(), lr=0.01)
    if mode in ("fused", "sharded"):
        model.fuse_optimizer(optimizer, shard_gradients=mode == "sharded")
    elif mode == "zero":
        optimizer = costep.optim.ZeroRedundancyOptimizer(
            model.parameters(), costep.optim.AdamW, lr=0.01
        )
    elif mode != "plain":
        optimizer = post_local_sgd(
            model,
            costep.optim.SGD(model.parameters(), **_LINEAR),  # type: ignore[arg-type]
            DiLoCoAverager(1, outer_options=_OUTER)
            if mode == "diloco"
            else PeriodicModelAverager(1),
            post_local_gradient_allreduce=False,
        )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def step(state: dict[str, Any], index: int, group: dist.ProcessGroup) -> None:
    indices, weight = costep.elastic.Batches(SAMPLES, BATCH).share(index, group)
    (_loss(state["model"], indices) * weight).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def keep_weights(state: dict[str, Any], folder: Path) -> None:
    draft = folder / f"draft{os.getpid()}"
    torch.save(flat(state["model"]), draft)
    draft.rename(folder / f"weights{os.getpid()}")


def flat(model: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def reference(mode: str, steps: int) -> torch.Tensor:
    """PyTorch alone, on each whole batch."""
    model = network()
    optimizer: torch.optim.Optimizer
    if mode in ("post_local", "diloco"):
        optimizer = torch.optim.SGD(model.parameters(), **_LINEAR)  # type: ignore[arg-type]
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    after: Callable[[int], None] = _outer_steps(model)
    batches = costep.elastic.Batches(SAMPLES, BATCH)
    for index in range(steps):
        _loss(model, batches.share(index).indices).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if mode == "diloco":
            after(index)
    return flat(model)


def _outer_steps(model: nn.Module) -> Callable[[int], None]:
    weights = flat(model)
    outer = torch.optim.SGD([weights], **_OUTER)  # type: ignore[arg-type]

    def take(index: int) -> None:
        if index == 0:
            weights.copy_(flat(model))
        else:
            weights.grad = weights - flat(model)
            outer.step()
        nn.utils.vector_to_parameters(weights.clone(), model.parameters())

    return take

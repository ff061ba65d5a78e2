"""One rank's training, in each placement of the optimizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

import costep
from costep import autograd, averaging, optim, rpc

from . import reference
from .reference import OPTIONS, PERIOD, WARM_UP

SYNCHRONOUS = (
    "DDP",
    "in backward",
    "fused",
    "fused, sharded",
    "fused in backward",
    "ZeRO",
)
LOCAL_SGD = ("post-local", "hierarchical", "DiLoCo")
ON_THE_OWNER = "on the owner"
PLACEMENTS = (*SYNCHRONOUS, *LOCAL_SGD, ON_THE_OWNER)
RPC_THREADS = 8

Phases = Callable[[str], AbstractContextManager[object]]
"""Gives the context in which the phase of that name runs."""


def join_group(url: str, rank: int, size: int, timeout: float) -> None:
    limit = timedelta(seconds=timeout)
    dist.init_process_group("costep", url, limit, size, rank)


def join_workers(url: str, rank: int, size: int, timeout: float) -> None:
    options = rpc.RpcBackendOptions(
        num_worker_threads=RPC_THREADS,
        init_method=url,
        init_timeout=timeout,
        rpc_timeout=2 * timeout,
        heartbeat_timeout=timeout,
    )
    rpc.init_rpc(f"worker{rank}", None, rank, size, options)


def place(
    placement: str, net: nn.Module, cleanup: ExitStack
) -> tuple[nn.Module, Any]:
    """The model to call and its optimizer, on the default process group."""
    params = list(net.parameters())
    if placement in ("hierarchical", "DiLoCo"):
        averager = (
            averaging.DiLoCoAverager(PERIOD, WARM_UP, delay=1)
            if placement == "DiLoCo"
            else averaging.HierarchicalModelAverager(
                reference.hierarchy(dist.get_world_size())
            )
        )
        inner = optim.AdamW(params, **OPTIONS)
        return net, optim.PostLocalSGDOptimizer(inner, averager)
    optimizer: Any
    if placement == "in backward":
        handle = optim.apply_optimizer_in_backward(optim.AdamW, params, OPTIONS)
        cleanup.callback(handle.remove)
        optimizer = handle.optimizer
    # With several buckets, some travel during backward.
    cap_mb = sum(param.nbytes for param in params) / 8 / 2**20
    ddp = costep.DistributedDataParallel(net, bucket_cap_mb=cap_mb)
    if placement == "ZeRO":
        optimizer = optim.ZeroRedundancyOptimizer(
            params, optim.AdamW, **OPTIONS
        )
    elif placement != "in backward":
        optimizer = optim.AdamW(params, **OPTIONS)
    if placement.startswith("fused"):
        ddp.fuse_optimizer(
            optimizer, "backward" in placement, "sharded" in placement
        )
    if placement == "post-local":
        periodic = averaging.PeriodicModelAverager(PERIOD, WARM_UP)
        optimizer = averaging.post_local_sgd(
            ddp, optimizer, periodic, post_local_gradient_allreduce=False
        )
    return ddp, optimizer


class Replica:
    """Trains the small model with the ranks of the default process group."""

    def __init__(self, placement: str, cleanup: ExitStack) -> None:
        self.placement = placement
        self.model, self.optimizer = place(
            placement, reference.model(), cleanup
        )

    def step(self, step: int, phase: Phases = nullcontext) -> None:
        with phase("forward"):
            loss = reference.loss(self.model, step, dist.get_rank())
        with phase("backward"):
            loss.backward()
        if self.placement != "in backward":
            averages = reference.averaged_ranks(self.placement, step, 1)
            with phase("averaging" if averages else "step"):
                self.optimizer.step()
                self.optimizer.zero_grad()

    def weights(self) -> Tensor:
        return reference.flat(self.model.parameters())

    def entries(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer}


class Trainer:
    """Trains the small model, whose halves are on the next two workers."""

    def __init__(self, rank: int, size: int) -> None:
        self.halves = [
            rpc.RemoteModule(
                f"worker{(rank + index + 1) % size}", reference.layer, (index,)
            )
            for index in range(2)
        ]
        self.params = [p for h in self.halves for p in h.remote_parameters()]
        self.optimizer = optim.DistributedOptimizer(
            optim.AdamW, self.params, **OPTIONS
        )

    def step(self, step: int, phase: Phases = nullcontext) -> None:
        first, second = self.halves
        with autograd.context() as context:
            with phase("forward"):
                loss = reference.loss(lambda x: second(first(x)), step, 0)
            with phase("backward"):
                autograd.backward(context, [loss])
            with phase("step"):
                self.optimizer.step(context)

    def weights(self) -> Tensor:
        return reference.flat(param.to_here() for param in self.params)

    def entries(self) -> dict[str, Any]:
        return {"model": self.params, "optimizer": self.optimizer}

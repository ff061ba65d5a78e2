"""AdamW on DTensors that two processes shard, beside PyTorch's fused AdamW."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import costep
from benchmarks.harness import alternate, duration, ratio, table
from benchmarks.optimizer import SHAPES


def row(workload: str, norm: float | None) -> list[str]:
    mesh = init_device_mesh("cpu", (2,))
    params = [
        distribute_tensor(torch.randn(shape), mesh, [Shard(0)])
        for shape in SHAPES[workload]
    ]
    for param in params:
        param.grad = param.clone()
    fused = torch.optim.AdamW(params, fused=True)

    def theirs() -> None:
        if norm:
            torch.nn.utils.clip_grad_norm_(params, norm, foreach=True)
        fused.step()

    ours = costep.optim.AdamW(params, max_grad_norm=norm).step
    times = alternate({"peer": theirs, "ours": ours}, before=dist.barrier)
    work = f"AdamW {workload}" + ", clipped" * bool(norm)
    return [work, *map(duration, times.values()), ratio(*times.values())]


def measure(_rank: int) -> list[list[str]]:
    return [row(workload, norm) for workload in SHAPES for norm in (None, 1)]


def main() -> None:
    header = ["Work", "PyTorch, fused", "costep", "Ratio"]
    table("Sharded parameters", header, costep.spawn(measure, 2)[0])

"""A training step with AdamW on two processes, beside PyTorch's DDP on Gloo.

Each Python rank drives a C++ rank through a pipe, so the two libraries take
turns within one run. Each side also times forward and backward alone, which
separates what the language costs from what the library does.
"""

import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import alternate, duration, ratio, table
from tests.support import free_port

# Steps a turn, and the target over PyTorch's fastest.
MODELS = {"wide": (2, 1.3), "small": (60, 2.3), "transformer": (2, 1.05)}
THEIRS = {
    "alone": "PyTorch: forward and backward alone",
    "usual": "DDP as usually written",
    "tuned": "DDP, bucket views and fused AdamW",
    "zero": "DDP, ZeroRedundancyOptimizer",
    "hooked": "DDP, _register_fused_optim",
}
OURS = {
    "alone": "LibTorch: forward and backward alone",
    "averaged": "costep",
    "fused": "costep, fuse_optimizer",
    "in_backward": "costep, fuse_optimizer in backward",
}
LR = 1e-6  # keeps the weights, and so the arithmetic, as they start


def build(name: str) -> tuple[nn.Module, torch.Tensor]:
    if name == "transformer":
        layer = nn.TransformerEncoderLayer(256, 4, 1024)
        model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        return model, torch.randn(64, 4, 256)
    widths = [1024] * 13 if name == "wide" else [64, 256, 256, 10]
    layers = map(nn.Linear, widths, widths[1:])
    model = nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU())))
    return model, torch.randn(32, widths[0])


def their_steps(name: str, strategy: str, steps: int) -> Callable[[], None]:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, x = build(name)
    optimizer = None
    if strategy != "alone":
        views = strategy != "usual"
        model = DistributedDataParallel(model, gradient_as_bucket_view=views)
    if strategy in ("usual", "tuned"):
        fused = strategy == "tuned" or None
        optimizer = torch.optim.AdamW(model.parameters(), LR, fused=fused)
    elif strategy == "zero":
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(),
            torch.optim.AdamW,
            parameters_as_bucket_view=True,
            lr=LR,
            fused=True,
        )
    elif strategy == "hooked":
        with warnings.catch_warnings(record=True):  # that it is deprecated
            model._register_fused_optim(torch.optim.AdamW, LR)

    def run() -> None:
        for _ in range(steps):
            model(x).square().mean().backward()
            if optimizer is not None:
                optimizer.step()
            (optimizer or model).zero_grad()

    return run


def our_steps(child: subprocess.Popen[str], strategy: str, steps: int) -> None:
    print(strategy, steps, file=child.stdin, flush=True)
    if not child.stdout.readline():
        raise RuntimeError("bench_training has failed")


def report(name: str, seconds: dict[str, float]) -> None:
    rows = []
    for side in (THEIRS, OURS):
        alone = seconds[side["alone"]]
        rows.append([side["alone"], duration(alone), "", ""])
        for label in list(side.values())[1:]:
            target = MODELS[name][1] if label == OURS["fused"] else None
            overhead = f"{(seconds[label] - alone) * 1e3:.3g} ms"
            speed = ratio(seconds[THEIRS["tuned"]], seconds[label], target)
            rows.append([label, duration(seconds[label]), overhead, speed])
    header = ["Strategy", "Step", "Above alone", "Over tuned DDP"]
    table(f"Training step, {name}, two processes", header, rows)


def rank_main(rank: int, ports: dict[str, int], names: list[str]) -> None:

    torch.set_num_threads(1)
    job = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    os.environ.update(
        job, MASTER_PORT=str(ports["torch"]), GLOO_SOCKET_IFNAME="lo"
    )
    dist.init_process_group("gloo")
    for name in names:
        steps = MODELS[name][0]
        with subprocess.Popen(
            ["bench_training", name],
            env={**os.environ, "MASTER_PORT": str(ports[name])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as child:
            contenders = {
                label: their_steps(name, strategy, steps)
                for strategy, label in THEIRS.items()
            } | {
                label: partial(our_steps, child, strategy, steps)
                for strategy, label in OURS.items()
            }
            turns = alternate(contenders, before=dist.barrier)
        if rank == 0:
            report(name, {label: t / steps for label, t in turns.items()})
    dist.destroy_process_group()


def main() -> None:
    names = sys.argv[1:] or list(MODELS)
    # Both sides keep freed memory. Otherwise page faults on new gradients
    # would cost some strategies more than their communication does.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**25)
    os.environ["MALLOC_TRIM_THRESHOLD_"] = str(2**31)
    ports = {name: free_port() for name in ["torch", *names]}
    torch.multiprocessing.spawn(rank_main, (ports, names), nprocs=2)

"""Time to equal accuracy on Fashion-MNIST, over a link of 100 Mbit/s.

Two network namespaces have two ranks each. After every period the clock stops,
and rank 0 scores its model on the test set.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    powerSGD_hook,
)
from torch.distributed.algorithms.model_averaging import averagers

import costep
from benchmarks import fashion
from benchmarks.harness import duration, ratio, table
from benchmarks.hosts import run_on_hosts
from costep.averaging import DiLoCoAverager, PeriodicModelAverager

RATE = "100mbit"
SEEDS = range(3)
PERIOD = 32
GOAL = 85  # per cent
MOST_STEPS = 2000

Run = tuple[nn.Module, torch.optim.Optimizer]


def their_adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fashion.RATE, fused=True)


def their_ddp(
    gloo: dist.ProcessGroup, hook: str | None, model: nn.Module
) -> Run:
    ddp = nn.parallel.DistributedDataParallel(
        model, process_group=gloo, gradient_as_bucket_view=True
    )
    if hook == "float16":
        ddp.register_comm_hook(gloo, default_hooks.fp16_compress_hook)
    elif hook == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(gloo, 4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp, their_adam(model)


# With no warm-up and no subgroup, both libraries are fastest without DDP.
def their_local(gloo: dist.ProcessGroup, model: nn.Module) -> Run:
    from torch.distributed.optim import PostLocalSGDOptimizer

    averager = averagers.PeriodicModelAverager(PERIOD, 0, gloo)
    optimizer = PostLocalSGDOptimizer(their_adam(model), averager)
    return model, optimizer


def our_local(averager: Callable[[int], object], model: nn.Module) -> Run:
    inner = costep.optim.AdamW(model.parameters(), fashion.RATE)
    optimizer = costep.optim.PostLocalSGDOptimizer(inner, averager(PERIOD))
    return model, optimizer


def time_to_goal(
    start: Callable[[nn.Module], Run],
    training: fashion.Samples,
    test: fashion.Samples,
    seed: int,
) -> tuple[float, int]:
    """The seconds and the steps."""
    model = fashion.classifier(seed)
    wrapped, optimizer = start(model)
    losses = fashion.losses(wrapped, training, seed, MOST_STEPS)
    seconds, score = 0.0, torch.zeros(1)
    dist.barrier()
    resumed = time.perf_counter()
    for step, loss in enumerate(losses):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % PERIOD == 0:
            dist.barrier()  # so that no rank's bytes travel off the clock
            seconds += time.perf_counter() - resumed
            if dist.get_rank() == 0:
                score.fill_(fashion.accuracy(model, test))
            dist.broadcast(score, 0)
            if score >= GOAL:
                return seconds, step + 1
            resumed = time.perf_counter()
    return float("inf"), MOST_STEPS


def measure() -> None:
    dist.init_process_group("costep")
    gloo = dist.new_group(backend="gloo")
    training, test = fashion.read("train"), fashion.read("t10k")
    int8 = partial(DiLoCoAverager, compression="int8")
    plain = {"outer_class": costep.optim.SGD, "outer_options": {"lr": 1}}
    contenders = {
        "PyTorch DDP": partial(their_ddp, gloo, None),
        "PyTorch DDP, float16 hook": partial(their_ddp, gloo, "float16"),
        "PyTorch DDP, PowerSGD of rank 4": partial(their_ddp, gloo, "PowerSGD"),
        "PyTorch post-local SGD": partial(their_local, gloo),
        "costep post-local SGD": partial(our_local, PeriodicModelAverager),
        "the same in int8": partial(our_local, partial(int8, **plain)),
        "costep DiLoCo, int8": partial(our_local, int8),
    }
    reached = {name: [] for name in contenders}
    for seed in SEEDS:
        for name, start in contenders.items():
            reached[name].append(time_to_goal(start, training, test, seed))
    if dist.get_rank() == 0:
        report(reached)
    dist.destroy_process_group()


def report(reached: dict[str, list[tuple[float, int]]]) -> None:
    medians = {
        name: statistics.median(seconds for seconds, _ in runs)
        for name, runs in reached.items()
    }
    ddp = medians["PyTorch DDP, float16 hook"]
    local = medians["PyTorch post-local SGD"]
    rows = []
    for name, runs in reached.items():
        rows.append(
            [
                name,
                ", ".join(str(steps) for _, steps in runs),
                duration(medians[name]),
                ratio(ddp, medians[name]),
                ratio(local, medians[name]),
            ]
        )
    header = ["Strategy", "Steps by seed", "Median time", "Over DDP in float16"]
    table(
        f"Two hosts of two ranks, {RATE}/s, to {GOAL}%",
        [*header, "Over PyTorch's post-local"],
        rows,
    )


def main() -> None:
    if not fashion.FOLDER.exists():
        print(f"\nThe slow_link benchmark {fashion.MISSING}")
        return
    run_on_hosts(["slow_link"], RATE, size=4)


if __name__ == "__main__":
    measure()

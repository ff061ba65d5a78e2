"""Training steps between two hosts on a rate-limited link, a rank on each.

`./dev bench overlap [transformer] [wide] [compiled]`
"""

import sys
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.harness import (
    alternate,
    duration,
    keep_freed_memory,
    ratio,
    table,
)
from benchmarks.hosts import link_bytes, run_on_hosts
from benchmarks.workloads import STRATEGIES, Trainer, trainer

RATE = "1gbit"
PEER_BUCKETS_MB = (1, 2, 4, 25)
WORKLOADS = ("transformer", "wide", "compiled")
DEFAULTS = ("averaged", "fused")
SHARDED = ("sharded", "in_backward")


def traffic(run: Trainer, steps: int = 2) -> str:
    """What crosses this host's link in a step."""
    dist.barrier()
    before = link_bytes()
    run.steps(steps)
    dist.barrier()
    return f"{(link_bytes() - before) / steps / 2**20:.1f} MiB"


def join() -> dist.ProcessGroup:
    """Joins the job, and returns a group for PyTorch's wrapper."""
    torch.set_num_threads(1)
    keep_freed_memory(True)
    dist.init_process_group("costep")
    return dist.new_group(backend="gloo")


def step_times(
    runs: dict[str, Trainer], rounds: int, steps: int
) -> dict[str, float]:
    """A turn has several steps, and lasts until all ranks have ended them."""

    def turn(run: Trainer) -> None:
        run.steps(steps)
        dist.barrier()

    turns = {label: partial(turn, run) for label, run in runs.items()}
    return {k: t / steps for k, t in alternate(turns, rounds).items()}


def measure(name: str, gloo: dist.ProcessGroup) -> None:
    model = "transformer" if name == "compiled" else name
    ours = DEFAULTS + (SHARDED if name == "transformer" else ())
    runs = {
        f"DDP, buckets of {size} MiB": trainer(model, "tuned", gloo, size)
        for size in PEER_BUCKETS_MB
    }
    peers = list(runs)
    runs |= {STRATEGIES[each]: trainer(model, each, gloo) for each in ours}
    for run in runs.values():
        if name == "compiled":
            run.compile()
        run.steps(3)
    seconds = step_times(runs, rounds=5 if name == "wide" else 11, steps=4)
    times = torch.tensor([seconds[peer] for peer in peers])
    dist.broadcast(times, 0)
    best = peers[times.argmin()]
    rows = [
        [
            label,
            duration(seconds[label]),
            ratio(seconds[best], seconds[label]),
            traffic(run),
        ]
        for label, run in runs.items()
        if label == best or label not in peers
    ]
    if dist.get_rank() == 0:
        header = ["Strategy", "Step", "Over DDP", "Traffic"]
        table(f"Two hosts, {RATE}: {name}", header, rows)


def main() -> None:
    run_on_hosts(["overlap", *(sys.argv[1:] or WORKLOADS)], RATE, size=2)


if __name__ == "__main__":
    group = join()
    for workload in sys.argv[1:]:
        measure(workload, group)
    dist.destroy_process_group()

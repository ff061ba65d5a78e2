"""The memory that a rank needs to train the wide model with AdamW."""

import gc
import os
import sys

import torch
import torch.distributed as dist

import costep
from benchmarks.harness import keep_freed_memory, mebibytes, table
from benchmarks.workloads import STRATEGIES, Trainer, trainer

SHOWN = ("usual", "tuned", "zero", "averaged", "our_zero", "fused", "sharded")


def state_mebibytes(run: Trainer) -> float:
    """The state that this rank keeps. A look at `state` would gather more."""
    optimizer = getattr(run.optimizer, "optim", run.optimizer)
    states = vars(optimizer)["state"].values()
    return sum(t.nbytes for state in states for t in state.values()) / 2**20


def measure(rank: int) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    keep_freed_memory(False)
    gloo = dist.new_group(backend="gloo")
    found = {}
    for strategy in SHOWN:
        trainer("small", strategy, gloo).steps(2)  # loads the code
        gc.collect()
        dist.barrier()
        before = mebibytes("Pss")
        run = trainer("wide", strategy, gloo)
        run.steps(3)
        run.model(run.x).sum().backward()
        dist.barrier()
        grown = mebibytes("Pss") - before
        dist.barrier()
        found[strategy] = [grown, state_mebibytes(run)]
        del run
    return found


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for size in map(int, sys.argv[1:] or (2, 4)):
        results = costep.spawn(measure, size)
        rows = []
        for strategy in SHOWN:
            grown, state = zip(*(r[strategy] for r in results), strict=True)
            rows.append(
                [
                    STRATEGIES[strategy],
                    f"{sum(grown) / size:.0f} MiB",
                    f"{max(state):.2f} MiB",
                ]
            )
        header = ["Strategy", "Proportional set, mean", "State, most"]
        table(f"Memory a rank after backward, {size} processes", header, rows)

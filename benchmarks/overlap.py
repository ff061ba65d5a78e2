"""Training steps between two hosts on a rate-limited link, a rank on each."""

import gc
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import (
    alternate,
    duration,
    keep_freed_memory,
    mebibytes,
    ratio,
    table,
)
from benchmarks.hosts import link_bytes, run_on_two_hosts
from benchmarks.workloads import STRATEGIES, trainer

RATE = "1gbit"
SHOWN = ("tuned", "zero", "averaged", "fused", "sharded", "in_backward")
BUCKET_MB = 1


def measure() -> None:
    torch.set_num_threads(1)
    keep_freed_memory(False)
    dist.init_process_group("costep")
    gloo = dist.new_group(backend="gloo")
    runs, columns = {}, {}
    for strategy in SHOWN:
        trainer("transformer", strategy, gloo).steps(2)  # loads the code
    for strategy in SHOWN:
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = mebibytes("VmRSS")
        runs[strategy] = trainer("transformer", strategy, gloo, BUCKET_MB)
        runs[strategy].steps(3)
        dist.barrier()
        crossed = link_bytes()
        runs[strategy].steps(4)
        dist.barrier()
        columns[strategy] = [
            f"{(link_bytes() - crossed) / 4 / 2**20:.2f} MiB",
            f"{mebibytes('VmHWM') - before:.0f} MiB",
        ]
    keep_freed_memory(True)
    steps = {strategy: run.step for strategy, run in runs.items()}
    seconds = alternate(steps, rounds=15, calls=2, before=dist.barrier)
    rows = [
        [
            STRATEGIES[strategy],
            duration(seconds[strategy]),
            ratio(seconds["tuned"], seconds[strategy]),
            *columns[strategy],
        ]
        for strategy in SHOWN
    ]
    if dist.get_rank() == 0:
        header = ["Strategy", "Step", "Over tuned DDP", "Traffic", "Peak"]
        table(f"Transformer, two hosts, {RATE}", header, rows)
    dist.destroy_process_group()


def main() -> None:
    run_on_two_hosts("overlap", RATE, size=2)


if __name__ == "__main__":
    measure()

"""An emulation of stragglers: 64 thread ranks, with sleeps for compute.

Every strategy meets the same stalls. The model is tiny, so what is timed is who
waits for whom. "Ideal" is the same schedule with free communication, computed.
"""

import time
from functools import partial

import torch
import torch.distributed as dist

import costep
from benchmarks.harness import duration, ratio, table
from costep.averaging import HierarchicalModelAverager, post_local_sgd

RANKS = 64
STEPS = 65  # ends with an averaging of all ranks
STEP_SECONDS, STALL_SECONDS = 0.055, 1
SYNCHRONOUS = {1: RANKS}
HIERARCHIES = [{2: 8, 4: 32, 8: RANKS}, {4: 32, 8: RANKS}]


def compute_times(chance: float, steps: int) -> torch.Tensor:
    draws = torch.rand(steps, RANKS, generator=torch.Generator().manual_seed(0))
    return STEP_SECONDS + STALL_SECONDS * (draws < chance).double()


def ideal(times: torch.Tensor, sizes: dict[int, int]) -> float:
    clocks = torch.zeros_like(times[0])
    for step, row in enumerate(times):
        due = [size for period, size in sizes.items() if step % period == 0]
        groups = (clocks + row).view(-1, max(due, default=1))
        clocks = groups.amax(1, keepdim=True).expand_as(groups).flatten()
    return clocks.max().item()


def measure(times: torch.Tensor, sizes: dict[int, int], rank: int) -> float:
    ddp = costep.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = costep.optim.SGD(ddp.parameters(), lr=0.01)
    if sizes != SYNCHRONOUS:
        optimizer = post_local_sgd(
            ddp,
            optimizer,
            HierarchicalModelAverager(sizes),
            post_local_gradient_allreduce=False,
        )
    x = torch.randn(4)
    for _ in range(2):  # after which DDP has agreed on its buckets
        ddp(x).sum().backward()
    dist.barrier()
    start = time.perf_counter()
    for seconds in times[:, rank].tolist():
        optimizer.zero_grad()
        loss = ddp(x).sum()
        time.sleep(seconds)
        loss.backward()
        optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    rows = []
    for chance in (0.01, 0.02):
        times, long = compute_times(chance, STEPS), compute_times(chance, 10001)
        for sizes in (SYNCHRONOUS, *HIERARCHIES):
            run = partial(measure, times, sizes)
            seconds = max(costep.spawn(run, RANKS, threads=True))
            if sizes == SYNCHRONOUS:
                baseline = seconds
            rows.append(
                [
                    f"{chance:.0%}",
                    "synchronous" if sizes == SYNCHRONOUS else f"`{sizes}`",
                    duration(seconds),
                    duration(ideal(times, sizes)),
                    ratio(baseline, seconds),
                    ratio(ideal(long, SYNCHRONOUS), ideal(long, sizes)),
                ]
            )
    header = ["Stalls", "Strategy", "Time", "Ideal", "Speed-up"]
    table("Stragglers", [*header, "Ideal speed-up, 10,000 steps"], rows)

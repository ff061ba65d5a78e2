"""Trains for many steps, and checks that each process's usage stays level."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from costep import rpc

from . import processes, reference, training
from .processes import Usage
from .report import Report, Request

_STEPS = 100_000
_SAMPLES = 10
_TIMEOUT = 600
PLACEMENTS = ("fused", "post-local", "DiLoCo", training.ON_THE_OWNER)

# In a full run, a leak of one malloc or one object in 30 steps exceeds these.
ALLOWED = Usage(
    heap=64 << 10,
    objects=1000,
    resident=2 << 20,
    descriptors=0,
    threads=0,
    segments=0,
)


def growth(
    step: Callable[[int], None], steps: int, look: Callable[[], list[Usage]]
) -> Usage:
    """The most that a process gained from early in the run to late in it.

    Each end is the least of three samples, which discounts what is in flight.
    """
    samples = []
    for sample in range(_SAMPLES):
        for number in range(
            sample * steps // _SAMPLES, (sample + 1) * steps // _SAMPLES
        ):
            step(number)
        samples.append(look())
    gains = [
        [
            min(values[-3:]) - min(values[1:4])
            for values in zip(*own, strict=True)
        ]
        for own in zip(*samples, strict=True)
    ]
    return Usage(*map(max, zip(*gains, strict=True)))


def excesses(gained: Usage) -> list[str]:
    return [
        f"{name} grew by {gain}"
        for name, gain, limit in zip(
            Usage._fields, gained, ALLOWED, strict=True
        )
        if gain > limit
    ]


def _work_and_wait() -> None:
    reference.loss(reference.model(), 0, 0).backward()
    time.sleep(1)


def _fill_queues(workers: int) -> None:
    """Each ZeroMQ queue gains a spare chunk after its first 256 messages."""
    too_large_to_bypass_it = bytes(100_000)
    for to in [*range(workers)] * 600:
        rpc.rpc_sync(to, len, (too_large_to_bypass_it,))


def _warm_up(workers: int) -> None:
    """Makes what starts on demand, which at step 50,000 looks like a leak."""
    calls = [*range(workers)] * training.RPC_THREADS
    torch.futures.wait_all([rpc.rpc_async(to, _work_and_wait) for to in calls])
    for to in range(workers):
        rpc.rpc_sync(to, _fill_queues, (workers,))


def _train(placement: str, steps: int, rank: int, folder: Path) -> Usage | None:
    url = f"file://{folder}/store"
    with ExitStack() as cleanup:
        job: training.Replica | training.Trainer
        if placement == training.ON_THE_OWNER:
            training.join_workers(url, rank, 3, _TIMEOUT)
            cleanup.callback(rpc.shutdown)
            if rank > 0:
                return None
            _warm_up(3)
            job = training.Trainer(0, 3)
            looks = [partial(rpc.rpc_sync, r, processes.usage) for r in (1, 2)]
        else:
            training.join_group(url, rank, 2, _TIMEOUT)
            job, looks = training.Replica(placement, cleanup), []
        gained = growth(
            job.step,
            steps,
            lambda: [processes.usage(), *(look() for look in looks)],
        )
        if not job.weights().isfinite().all():
            raise ArithmeticError("the weights are not finite")
        return gained


def run(request: Request) -> Report:
    steps = request.share_of(_STEPS)
    report = Report([("growth of", "steps", *Usage._fields)])
    for placement in PLACEMENTS:
        size = 3 if placement == training.ON_THE_OWNER else 2
        ranks = processes.run_ranks(partial(_train, placement, steps), size)
        gained = Usage(*map(max, zip(*filter(None, ranks), strict=True)))
        report.rows.append((placement, steps, *gained))
        report.failures += (f"long: {placement}: {e}" for e in excesses(gained))
    return report

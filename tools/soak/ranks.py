"""Trains on many more ranks than cores, against one process."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import costep
from costep import checkpoint, rpc

from . import processes, reference, training
from .report import Report, Request

_STEPS = 8
_THREADS, _PROCESSES = 64, 16
_TIMEOUT = 600


def _train(job: training.Replica | training.Trainer, folder: Path) -> Tensor:
    """The weights after each step. One step is undone by a checkpoint."""
    history = []
    for step in range(_STEPS):
        if step == _STEPS // 2:
            checkpoint.save(job.entries(), folder)
            job.step(step)
            checkpoint.load(job.entries(), folder)
        job.step(step)
        history.append(job.weights())
    return torch.stack(history)


def _replica(placement: str, folder: Path, _rank: int) -> Tensor:
    with ExitStack() as cleanup:
        return _train(training.Replica(placement, cleanup), folder / "saved")


def _in_threads(placement: str, _rank: int, folder: Path) -> list[Tensor]:
    train = partial(_replica, placement, folder)
    return costep.spawn(train, _THREADS, threads=True)


def _in_process(placement: str, rank: int, folder: Path) -> list[Tensor]:
    url = f"file://{folder}/store"
    if placement != training.ON_THE_OWNER:
        training.join_group(url, rank, _PROCESSES, _TIMEOUT)
        return [_replica(placement, folder, rank)]
    # Every worker trains a model of its own, and owns parts of two others.
    training.join_workers(url, rank, _PROCESSES, _TIMEOUT)
    history = _train(
        training.Trainer(rank, _PROCESSES), folder / f"saved{rank}"
    )
    rpc.shutdown()
    return [history]


def run(_request: Request) -> Report:
    report = Report([("placement", "ranks", "largest error", "time")])
    jobs = [("threads", _in_threads, 1), ("processes", _in_process, _PROCESSES)]
    for kind, body, count in jobs:
        for placement in training.PLACEMENTS:
            if kind == "threads" and placement == training.ON_THE_OWNER:
                continue  # a Python process is one worker
            start = time.monotonic()
            results = processes.run_ranks(partial(body, placement), count)
            took = f"{time.monotonic() - start:.1f} s"
            got = torch.stack([own for each in results for own in each], dim=1)
            size = got.shape[1]
            answers = reference.answers(placement, size, _STEPS)
            expected = torch.stack([answer.weights for answer in answers])
            error = f"{(got - expected).abs().max():.0e}"
            report.rows.append((placement, f"{size} {kind}", error, took))
            name = f"ranks: {placement} on {size} {kind}"
            if reference.differs(got, expected):
                report.failures.append(f"{name} differs from one process")
            if placement in training.SYNCHRONOUS and (got != got[:, :1]).any():
                report.failures.append(f"{name} has replicas that differ")
    return report

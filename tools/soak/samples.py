"""Real checkpoints, from which the fuzzers start."""

import random
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

from costep import checkpoint
from costep.checkpoint import PerRank

from . import processes, training

MANIFEST = "costep-checkpoint.json"
PLACEMENTS = ("DDP", "fused", "ZeRO", "post-local", "DiLoCo")


def state_of(job: training.Replica, rank: int) -> dict[str, Any]:
    """A job's entries, and one of each other kind that the format has."""
    numbers = [None, True, -7, 2**80, 0.5, float("inf"), "$é\n", b"\0\xff"]
    dtypes = (torch.bool, torch.bfloat16, torch.int64, torch.complex64)
    return {
        **job.entries(),
        "scheduler": torch.optim.lr_scheduler.StepLR(job.optimizer, 3),
        "generator": PerRank(torch.Generator().manual_seed(rank), "first"),
        "kept": PerRank(random.Random(rank).random(), "keep"),
        "mean": PerRank({1: rank / 2, 2: [torch.ones(2) * rank]}, "mean"),
        "data": {"$list": numbers, "set": {1, "a"}, "pairs": {(1, 2): 3}},
        "tensors": [torch.arange(6).view(2, 3).T.to(d) for d in dtypes],
        "array": numpy.arange(3.0),
    }


def _save(target: Path, rank: int, folder: Path) -> None:
    training.join_group(f"file://{folder}/store", rank, 2, 600)
    for placement in PLACEMENTS:
        job = training.Replica(placement, ExitStack())
        state = state_of(job, rank)
        for step in range(6):  # which leaves DiLoCo with an exchange under way
            job.step(step)
        checkpoint.save(state, target / placement)


def save_all(target: Path) -> None:
    """Two ranks write a folder in `target` for each of PLACEMENTS."""
    processes.run_ranks(partial(_save, target), 2)

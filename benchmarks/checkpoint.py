"""Saving and loading a model and its AdamW state, on two processes.

Each is timed after a step of training, as in a real loop.
"""

import os
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import costep
from benchmarks.harness import (
    alternate,
    duration,
    keep_freed_memory,
    ratio,
    table,
)
from benchmarks.workloads import trainer

Contenders = dict[str, Callable[[], object]]


def measure(rank: int, root: Path) -> dict[str, dict[str, float]]:
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    gloo = dist.new_group(backend="gloo")
    fused, tuned = (trainer("wide", each, gloo) for each in ("fused", "tuned"))
    ours = {"model": fused.model, "optimizer": fused.optimizer}
    net, optimizer = tuned.model, tuned.optimizer
    tuned.step()
    weights, moments = get_state_dict(net, optimizer)
    theirs = {"model": weights, "optimizer": moments}
    dcp_options = {"checkpoint_id": root / "dcp", "process_group": gloo}
    pending: list[Future[object]] = []

    def save_whole() -> None:
        if rank == 0:
            with open(root / "whole", "wb") as file:
                torch.save([net.state_dict(), optimizer.state_dict()], file)
                file.flush()
                os.fsync(file.fileno())

    def load_whole() -> None:
        saved = torch.load(root / "whole")
        net.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])

    def train() -> None:
        while pending:
            pending.pop().result()
        fused.step()
        dist.barrier()

    def run(contender: Callable[[], object]) -> None:
        if isinstance(result := contender(), Future):
            pending.append(result)
        dist.barrier()

    works: dict[str, Contenders] = {
        "save": {
            "costep": partial(costep.checkpoint.save, ours, root / "ours"),
            "dcp": partial(dcp.save, theirs, **dcp_options),
            "whole": save_whole,
        },
        "load": {
            "costep": partial(costep.checkpoint.load, ours, root / "ours"),
            "dcp": partial(dcp.load, theirs, **dcp_options),
            "whole": load_whole,
        },
        "async_save, until it returns": {
            "costep": partial(costep.checkpoint.async_save, ours, root / "a"),
            "dcp": partial(dcp.async_save, theirs, **dcp_options),
        },
    }

    def timed(contenders: Contenders) -> dict[str, float]:
        turns = {name: partial(run, each) for name, each in contenders.items()}
        return alternate(turns, before=train)

    times = {work: timed(contenders) for work, contenders in works.items()}
    keep_freed_memory(False)
    times["load into new memory"] = timed(works["load"])
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        times = costep.spawn(partial(measure, root=Path(folder)), 2)[0]
    rows = []
    for work, seconds in times.items():
        ours, *peers = seconds.values()
        cells = [*map(duration, seconds.values()), ""][:3]
        rows.append([work, *cells, ratio(min(peers), ours)])
    header = ["Work", "costep", "torch.distributed.checkpoint", "torch.save"]
    table("A checkpoint of 151 MB", [*header, "Speed-up"], rows)


if __name__ == "__main__":
    main()

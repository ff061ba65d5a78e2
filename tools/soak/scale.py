"""Compares the cost of ten times the tensors, or the size, with the usual."""

import gc
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from costep import (
    DistributedDataParallel,
    autograd,
    averaging,
    checkpoint,
    optim,
    rpc,
)

from . import processes, training
from .report import Report, Request

_TIMEOUT = 600
_REPEATS = 5


class Shape(NamedTuple):
    tensors: int
    elements: int


# Small tensors show what each one costs, and large ones what each byte does.
_PAIRS = {
    "count": (Shape(300, 256), Shape(3000, 256)),
    "size": (Shape(16, 200_000), Shape(16, 2_000_000)),
}

# The work grows by 10, and a quadratic cost by 100. Time gets more room, since
# the larger model no longer fits the caches.
_TIME_LIMIT, _MEMORY_LIMIT = 25, 11
_MEMORY_GRAIN = 1 << 20  # less than this is the allocator's noise


class Net(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        tensors = (torch.ones(shape.elements) for _ in range(shape.tensors))
        self.params = nn.ParameterList(map(nn.Parameter, tensors))

    def forward(self) -> Tensor:
        return torch.stack([param.sum() for param in self.parameters()]).sum()


Action = Callable[[], object]


def _optimizer_step(shape: Shape, _folder: Path) -> Action:
    net = Net(shape)
    net().backward()
    return optim.AdamW(net.parameters()).step


def _wrapping(shape: Shape, _folder: Path) -> Action:
    return partial(DistributedDataParallel, Net(shape))


def _training_step(placement: str, shape: Shape, _folder: Path) -> Action:
    model, optimizer = training.place(placement, Net(shape), ExitStack())

    def step() -> None:
        model().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _averaging(shape: Shape, _folder: Path) -> Action:
    params = list(Net(shape).parameters())
    return partial(
        averaging.PeriodicModelAverager(1).average_parameters, params
    )


def _checkpoint(shape: Shape, folder: Path) -> Action:
    model, optimizer = training.place("fused", Net(shape), ExitStack())
    model().backward()
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer}

    def save_and_load() -> None:
        checkpoint.save(state, folder / "saved")
        checkpoint.load(state, folder / "saved")

    return save_and_load


def _remote_step(shape: Shape, _folder: Path) -> Action:
    owner = f"worker{1 - rpc.get_worker_info().id}"
    model = rpc.RemoteModule(owner, Net, (shape,))
    optimizer = optim.DistributedOptimizer(
        optim.AdamW, model.remote_parameters()
    )

    def step() -> None:
        with autograd.context() as context:
            autograd.backward(context, [model()])
            optimizer.step(context)

    return step


Prepare = Callable[[Shape, Path], Action]
WORK: dict[str, Prepare] = {
    "optimizer step": _optimizer_step,
    "DDP construction": _wrapping,
    "DDP step": partial(_training_step, "DDP"),
    "fused step": partial(_training_step, "fused"),
    "ZeRO step": partial(_training_step, "ZeRO"),
    "averaging": _averaging,
    "save and load": _checkpoint,
    "distributed step": _remote_step,
}


class Cost(NamedTuple):
    seconds: float
    """Of the CPU for one action, which other programs hardly disturb."""
    memory: int
    """At the peak, the preparation included."""


def _measure(prepare: Prepare, shape: Shape, rank: int, folder: Path) -> Cost:
    training.join_group(f"file://{folder}/group", rank, 2, _TIMEOUT)
    if prepare is _remote_step:
        training.join_workers(f"file://{folder}/workers", rank, 2, _TIMEOUT)
    prepare(Shape(2, 2), folder)()  # brings the code into memory
    gc.collect()
    processes.LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = processes.status_field("VmRSS")
    torch.distributed.barrier()
    action = prepare(shape, folder)
    times = []
    for _ in range(_REPEATS):
        torch.distributed.barrier()
        start = time.process_time()
        action()
        torch.distributed.barrier()
        times.append(time.process_time() - start)
        gc.collect()
    peak = processes.status_field("VmHWM")
    if prepare is _remote_step:
        rpc.shutdown()
    return Cost(min(times), 1024 * (peak - before))


def cost(prepare: Prepare, shape: Shape) -> Cost:
    """The sum over two ranks."""
    ranks = processes.run_ranks(partial(_measure, prepare, shape), 2)
    return Cost(sum(r.seconds for r in ranks), sum(r.memory for r in ranks))


def run(_request: Request) -> Report:
    kinds = [f"{k} by {by}" for by in _PAIRS for k in ("time", "memory")]
    report = Report([("growth of", *kinds)])
    for name, prepare in WORK.items():
        cells = []
        for by, shapes in _PAIRS.items():
            usual, large = (cost(prepare, shape) for shape in shapes)
            slower = large.seconds / usual.seconds
            larger = large.memory / max(usual.memory, _MEMORY_GRAIN)
            cells.append(f"{slower:.1f}x to {1e3 * large.seconds:.0f} ms")
            cells.append(f"{larger:.1f}x to {large.memory >> 20} MiB")
            if slower > _TIME_LIMIT or larger > _MEMORY_LIMIT:
                report.failures.append(f"scale: {name} outgrows the {by}")
        report.rows.append((name, *cells))
    return report

"""The other collectives, through torch.distributed, beside Gloo."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import costep
from benchmarks.harness import alternate, duration, ratio, table

SIZES = {4 << 10: "4 KiB", 256 << 10: "256 KiB", 16 << 20: "16 MiB"}


def there_and_back(x: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    rank = dist.get_rank()
    for move in (dist.send, dist.recv)[:: 1 if rank == 0 else -1]:
        move(x, 1 - rank, group=group)


def collectives(size: int, rank: int) -> dict[str, Callable[..., object]]:
    whole, other, half = (torch.zeros(size // n) for n in (4, 4, 8))
    parts = list(whole.chunk(2)) if rank == 0 else None
    return {
        "broadcast": partial(dist.broadcast, whole, 0),
        "reduce": partial(dist.reduce, whole, 0),
        "all-gather": partial(dist.all_gather_single, whole, half),
        "reduce-scatter": partial(dist.reduce_scatter_single, half, whole),
        "gather": partial(dist.gather, half, parts, 0),
        "scatter": partial(dist.scatter, half, parts, 0),
        "all-to-all": partial(dist.all_to_all_single, other, whole),
        "send and back": partial(there_and_back, whole),
        **({"barrier": dist.barrier} if size == min(SIZES) else {}),
    }


def measure(rank: int) -> dict[str, list[str]]:
    groups = {"gloo": dist.new_group(backend="gloo"), "costep": None}
    cells: dict[str, list[str]] = {}
    for size in SIZES:
        for name, call in collectives(size, rank).items():
            contenders = {k: partial(call, group=g) for k, g in groups.items()}
            t = alternate(
                contenders, 7, 50 if size < 1 << 20 else 3, dist.barrier
            )
            cell = f"{duration(t['costep'])}, {ratio(t['gloo'], t['costep'])}"
            cells.setdefault(name, []).append(cell)
    return cells


def main() -> None:
    cells = costep.spawn(measure, 2)[0]
    table(
        "Other collectives, 2 processes",
        ["Collective", *SIZES.values()],
        [[name, *row, "", ""][:4] for name, row in cells.items()],
    )

"""One averaging of a model on two processes, beside PyTorch's averager."""

import os
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging import averagers

import costep
from benchmarks.harness import alternate, duration, ratio, table

SHAPES = {"wide": [(1024, 1024), (1024,)] * 12, "many": [(256,)] * 1000}


def measure(_rank: int) -> list[list[str]]:
    torch.set_num_threads(1)
    contenders = {
        "gloo": averagers.PeriodicModelAverager(
            2, process_group=dist.new_group(backend="gloo")
        ),
        "mixed": averagers.PeriodicModelAverager(2),
        "ours": costep.averaging.PeriodicModelAverager(2),
    }

    def one_period(name: str, params: list[torch.nn.Parameter]) -> None:
        for _ in range(2):
            contenders[name].average_parameters(params)

    rows = []
    for model, shapes in SHAPES.items():
        calls = {}
        for name in contenders:
            params = [torch.nn.Parameter(torch.randn(s)) for s in shapes]
            for param in params:  # or PyTorch would leave it out
                param.grad = torch.empty_like(param)
            calls[name] = partial(one_period, name, params)
        seconds = alternate(calls, rounds=15, calls=2, before=dist.barrier)
        speed = ratio(seconds["gloo"], seconds["ours"])
        rows.append([model, *map(duration, seconds.values()), speed])
    return rows


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    header = ["Model", "PyTorch on Gloo", 'PyTorch on "costep"', "costep"]
    rows = costep.spawn(measure, 2)[0]
    table("One averaging, two processes", [*header, "Over Gloo"], rows)

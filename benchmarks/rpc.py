"""RPC between two processes, beside torch.distributed.rpc.

`./dev bench rpc` measures on one host, and `./dev bench rpc tcp` between two
network namespaces. Each contender runs in processes of its own, in turn,
because an idle PyTorch worker polls and would slow the others.
"""

import functools
import os
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed.rpc

import costep.rpc
from benchmarks.harness import alternate, duration, ratio, table
from tests.rpc.workers import run_job
from tests.support import Host, two_hosts

WORK = {
    "echo": ("echo of a one-element tensor", 3),
    "burst": ("1000 asynchronous echoes", 4),
    "large": ("echo of 64 MiB", 1.5),
}
ROUNDS = 3
SECRET = "the secret of a benchmark"

Times = dict[str, float]


def identity(value: torch.Tensor) -> torch.Tensor:
    return value


def timed(work: Callable[[], object], calls: int) -> float:
    return alternate({"": work}, rounds=3, calls=calls)[""]


def time_echoes(rpc: Any) -> Times:
    small, large = (torch.randn(1),), (torch.randn(16 << 20),)

    def burst() -> None:
        futures = [rpc.rpc_async("1", identity, small) for _ in range(1000)]
        for future in futures:
            future.wait()

    return {
        "echo": timed(lambda: rpc.rpc_sync("1", identity, small), 200),
        "burst": timed(burst, 1),
        "large": timed(lambda: rpc.rpc_sync("1", identity, large), 1),
    }


def worker(ours: bool, options: dict[str, Any], rank: int, size: int) -> Times:
    warnings.simplefilter("ignore")
    rpc: Any = costep.rpc if ours else torch.distributed.rpc
    rpc.init_rpc(
        str(rank),
        rank=rank,
        world_size=size,
        rpc_backend_options=rpc.TensorPipeRpcBackendOptions(**options),
    )
    times = time_echoes(rpc) if rank == 0 else {}
    rpc.shutdown()
    return times


def cpp_worker(rank: int, size: int) -> Times:
    place = {"RANK": str(rank), "WORLD_SIZE": str(size)}
    output = subprocess.check_output("bench_rpc", env=os.environ | place)
    return {
        n: float(t) for n, t in map(str.split, output.decode().splitlines())
    }


def measure(
    contenders: dict[str, tuple[Callable[[int, int], Times], dict[str, str]]],
    hosts: Sequence[Host] = (),
) -> dict[str, Times]:
    """The median times of each contender, given with its environment."""
    runs: dict[str, list[Times]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, (main, environment) in contenders.items():
            environment = {"OMP_NUM_THREADS": "1", **environment}
            runs[name].append(run_job(main, 2, hosts, **environment)[0])
    return {
        name: {w: statistics.median(t[w] for t in times) for w in WORK}
        for name, times in runs.items()
    }


def on_one_host() -> None:
    sockets = {"_transports": ["uv"]}
    times = measure(
        {
            "torch": (functools.partial(worker, False, {}), {}),
            "torch, sockets": (functools.partial(worker, False, sockets), {}),
            "python": (functools.partial(worker, True, {}), {}),
            "c++": (cpp_worker, {}),
        }
    )
    rows = []
    for work, (label, target) in WORK.items():
        peer = min(times["torch"][work], times["torch, sockets"][work])
        python, cpp = times["python"][work], times["c++"][work]
        cells = duration(peer), duration(python), ratio(peer, python, target)
        rows.append((label, *cells, duration(cpp)))
    header = "Work", "PyTorch", "costep", "Ratio", "costep from C++"
    table("RPC, two processes on one host", header, rows)


def between_hosts() -> None:
    sockets = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]}
    link = {"TP_SOCKET_IFNAME": "link0", "GLOO_SOCKET_IFNAME": "link0"}
    ours = functools.partial(worker, True, {})
    with two_hosts() as hosts:
        times = measure(
            {
                "PyTorch": (functools.partial(worker, False, sockets), link),
                "costep, insecure": (ours, {"COSTEP_RPC_INSECURE": "1"}),
                "costep, encrypted": (ours, {"COSTEP_RPC_SECRET": SECRET}),
                "the same from C++": (
                    cpp_worker,
                    {"COSTEP_RPC_SECRET": SECRET},
                ),
            },
            hosts,
        )
    rows = [
        (label, *(duration(each[work]) for each in times.values()))
        for work, (label, _) in WORK.items()
    ]
    table("RPC over TCP, two network namespaces", ("Work", *times), rows)


def main() -> None:
    between_hosts() if sys.argv[1:] == ["tcp"] else on_one_host()

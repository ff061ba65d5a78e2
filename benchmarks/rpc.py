"""RPC between two processes, beside torch.distributed.rpc.

`./dev bench rpc host` measures on one host, `./dev bench rpc tcp` between two
network namespaces, and `./dev bench rpc trainers` several trainers with one
server. Each contender runs in processes of its own, in turn, because an idle
PyTorch worker polls and would slow the others.
"""

import functools
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed.autograd
import torch.distributed.optim
import torch.distributed.rpc

import costep.autograd
import costep.rpc
from benchmarks.harness import alternate, duration, ratio, table
from costep.optim import DistributedOptimizer
from tests.rpc.workers import processes, run_job
from tests.support import Host, two_hosts

WORK = {
    "echo": "echo of a one-element tensor",
    "burst": "1000 asynchronous echoes",
    "large": "echo of 64 MiB",
    "step": "remote training step",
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


def make_network() -> torch.nn.Module:
    layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64)
    return torch.nn.Sequential(*layers)


def forward(network: Any, x: torch.Tensor) -> Any:
    return network.local_value()(x)


def parameters(ours: bool, network: Any) -> list[Any]:
    wrap = library(ours)[0].RRef
    return [wrap(param) for param in network.local_value().parameters()]


def library(ours: bool) -> tuple[Any, Any, Any]:
    if ours:
        return costep.rpc, costep.autograd, DistributedOptimizer
    peer = torch.distributed
    return peer.rpc, peer.autograd, peer.optim.DistributedOptimizer


def training_step(
    ours: bool, network: Any, **options: bool
) -> Callable[[], None]:
    rpc, autograd, optimizer_class = library(ours)
    params = rpc.rpc_sync("1", parameters, (ours, network))
    optimizer = optimizer_class(torch.optim.Adam, params, **options)
    x, y = torch.randn(2, 32, 64)

    def step() -> None:
        with autograd.context() as context_id:
            output = rpc.rpc_sync("1", forward, (network, x))
            loss = torch.nn.functional.mse_loss(output, y)
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)

    return step


def join(ours: bool, options: dict[str, Any], rank: int, size: int) -> Any:
    warnings.simplefilter("ignore")
    rpc = library(ours)[0]
    rpc.init_rpc(
        str(rank),
        rank=rank,
        world_size=size,
        rpc_backend_options=rpc.TensorPipeRpcBackendOptions(**options),
    )
    return rpc


def worker(ours: bool, options: dict[str, Any], rank: int, size: int) -> Times:
    rpc = join(ours, options, rank, size)
    times = {}
    if rank == 0:
        times = time_echoes(rpc)
        network = rpc.remote("1", make_network)
        times["step"] = timed(training_step(ours, network), 100)
    rpc.shutdown()
    return times


steps: list[Callable[[], None]] = []


def prepare(ours: bool, network: Any, options: dict[str, bool]) -> None:
    steps[:] = [training_step(ours, network, **options)]


def train_for(seconds: float) -> tuple[float, int]:
    """The steps a second that completed, and how many steps failed."""
    done = failed = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        try:
            steps[0]()
            done += 1
        except RuntimeError:
            failed += 1
    return done / elapsed, failed


def trainer(ours: bool, rank: int, size: int) -> list[str]:
    """Rank 1 is the server. Rank 0 has the others train, itself included."""
    # With more processes than cores, PyTorch is fastest without its polling.
    rpc = join(ours, {"_transports": ["uv"]}, rank, size)
    cells = []

    def on_trainers(function: Callable[..., Any], *args: Any) -> list[Any]:
        ranks = [0, *range(2, size)]
        calls = [rpc.rpc_async(str(to), function, args) for to in ranks]
        return [call.wait() for call in calls]

    modes = [{}, {"hogwild": True}] if ours else [{}]
    for options in modes if rank == 0 else []:
        on_trainers(prepare, ours, rpc.remote("1", make_network), options)
        on_trainers(train_for, 0.5)
        rates, failures = zip(*on_trainers(train_for, 2), strict=True)
        failed = f" ({sum(failures)} steps failed)" if any(failures) else ""
        cells.append(f"{sum(rates):.0f}{failed}")
    rpc.shutdown()
    return cells


def many_trainers() -> None:
    rows = []
    for count in (1, 2, 4, 8):
        theirs, ours = (
            run_job(functools.partial(trainer, each), count + 1)[0]
            for each in (False, True)
        )
        rows.append((count, *theirs, *ours))
    header = "Trainers", "PyTorch", "costep", "costep, hogwild"
    table("Steps a second of all trainers, with one server", header, rows)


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
    for work, label in WORK.items():
        peer = min(times["torch"][work], times["torch, sockets"][work])
        python, cpp = times["python"][work], times["c++"][work]
        cells = duration(peer), duration(python), ratio(peer, python)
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
        (
            label,
            *(duration(each[work]) for each in times.values()),
            ratio(times["PyTorch"][work], times["costep, encrypted"][work]),
        )
        for work, label in WORK.items()
    ]
    header = "Work", *times, "Encrypted, over PyTorch"
    table("RPC over TCP, two network namespaces", header, rows)


def main() -> None:
    processes.set_forkserver_preload([__name__, "torch._dynamo"])
    parts = {
        "host": on_one_host,
        "tcp": between_hosts,
        "trainers": many_trainers,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()

"""All-reduce of float32 on one host, beside Gloo and Open MPI."""

import shutil
import subprocess
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import costep
from benchmarks.harness import alternate, duration, ratio, table

SIZES = {
    4 << 10: "4 KiB",
    256 << 10: "256 KiB",
    4 << 20: "4 MiB",
    64 << 20: "64 MiB",
}


def calls_for(size: int, most: int) -> int:
    return max(1, min(most, (32 << 20) // size))


def beside_gloo(
    sizes: list[int], most: int, rank: int
) -> dict[int, dict[str, float]]:
    groups = {"gloo": dist.new_group(backend="gloo"), "costep": None}
    times = {}
    for size in sizes:
        reduce = partial(dist.all_reduce, torch.zeros(size // 4))
        contenders = {
            name: partial(reduce, group=g) for name, g in groups.items()
        }
        times[size] = alternate(
            contenders, 7, calls_for(size, most), dist.barrier
        )
    return times


def through_torch(ranks: int, sizes: list[int]) -> None:
    times = costep.spawn(
        partial(beside_gloo, sizes, 100 if ranks == 2 else 10), ranks
    )[0]
    table(
        f"All-reduce through torch.distributed, {ranks} processes",
        ["Size", "Gloo", "costep", "Speed-up"],
        [
            [
                SIZES[size],
                duration(t["gloo"]),
                duration(t["costep"]),
                ratio(t["gloo"], t["costep"]),
            ]
            for size, t in times.items()
        ],
    )


def from_cpp() -> None:
    if not shutil.which("bench_allreduce"):
        print("\nFrom C++ this needs Open MPI: sudo apt install libopenmpi-dev")
        return
    mpirun = ["mpirun", "--allow-run-as-root", "--use-hwthread-cpus", "-n", "2"]
    mpirun += ["--mca", "btl", "self,sm"]  # shared memory, its fastest
    rows = []
    for line in subprocess.check_output(
        [*mpirun, "bench_allreduce"]
    ).splitlines():
        size, mpi, plain, arena = map(float, line.split())
        rows.append(
            [
                SIZES[int(size)],
                *map(duration, (mpi, plain)),
                ratio(mpi, plain),
                duration(arena),
                ratio(mpi, arena),
            ]
        )
    header = [
        "Size",
        "Open MPI",
        "costep",
        "Speed-up",
        "In the arena",
        "Speed-up",
    ]
    table("All-reduce from C++, 2 processes", header, rows)


def time_alone(size: int, rank: int) -> float:
    reduce = partial(dist.all_reduce, torch.zeros(size // 4))
    return alternate({"": reduce}, 3, calls_for(size, 200))[""]


def in_torch_threads(fn: Callable[[int], float], ranks: int) -> list[float]:
    """Runs `fn` in PyTorch's threaded test group."""
    from concurrent.futures import ThreadPoolExecutor

    from torch.testing._internal.distributed import multi_threaded_pg as peer

    def run(rank: int) -> float:
        torch.set_num_threads(1)
        dist.init_process_group(
            "threaded", rank=rank, world_size=ranks, store=store
        )
        try:
            return fn(rank)
        finally:
            dist.destroy_process_group()

    store = dist.HashStore()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    peer._install_threaded_pg()
    try:
        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(run, range(ranks)))
    finally:
        peer._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)


def on_threads() -> None:
    rows = []
    for size in (4 << 10, 4 << 20, 64 << 20):
        timed = partial(time_alone, size)
        turns = [
            (in_torch_threads(timed, 2)[0], costep.spawn(timed, 2, True)[0])
            for _ in range(3)
        ]
        peer, ours = (sorted(times)[1] for times in zip(*turns, strict=True))
        rows.append(
            [SIZES[size], duration(peer), duration(ours), ratio(peer, ours)]
        )
    header = ["Size", "PyTorch's threaded group", "costep", "Speed-up"]
    table("All-reduce through torch.distributed, 2 threads", header, rows)


def main() -> None:
    from_cpp()
    through_torch(2, list(SIZES))
    through_torch(8, list(SIZES)[:3])
    on_threads()

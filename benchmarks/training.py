"""A training step with AdamW on two processes, beside PyTorch's DDP on Gloo.

Each Python rank also drives a C++ rank through a pipe, so that all take turns
within one run. Each language times forward and backward alone as well, which
separates what the language costs from what the library does.
"""

import os
import subprocess
import sys
from functools import partial

import torch
import torch.distributed as dist

import costep
from benchmarks.harness import alternate, duration, ratio, table
from benchmarks.workloads import STRATEGIES, trainer
from tests.support import free_port

STEPS_A_TURN = {"wide": 2, "small": 60, "transformer": 2}
IN_CPP = {
    "alone": "C++: forward and backward alone",
    "averaged": "C++: costep, bucket views",
    "fused": "C++: costep, fuse_optimizer",
    "in_backward": "C++: costep, fuse_optimizer in backward",
}


def cpp_steps(child: subprocess.Popen[str], strategy: str, steps: int) -> None:
    print(strategy, steps, file=child.stdin, flush=True)
    if not child.stdout.readline():
        raise RuntimeError("bench_training has failed")


def report(seconds: dict[str, dict[str, float]]) -> None:
    """Takes the seconds of a step, by model and strategy."""
    peer = STRATEGIES["tuned"]
    rows = [
        [
            label,
            *(
                f"{duration(t[label])}, {ratio(t[peer], t[label])}"
                for t in seconds.values()
            ),
        ]
        for label in (*STRATEGIES.values(), *IN_CPP.values())
    ]
    table("Training step, two processes", ["Strategy", *seconds], rows)


def rank_main(ports: dict[str, int], rank: int) -> None:
    torch.set_num_threads(1)
    gloo = dist.new_group(backend="gloo")
    job = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    seconds = {}
    for name, port in ports.items():
        steps = STEPS_A_TURN[name]
        with subprocess.Popen(
            ["bench_training", name],
            env={**os.environ, **job, "MASTER_PORT": str(port)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as child:
            contenders = {
                label: partial(trainer(name, strategy, gloo).steps, steps)
                for strategy, label in STRATEGIES.items()
            } | {
                label: partial(cpp_steps, child, strategy, steps)
                for strategy, label in IN_CPP.items()
            }
            turns = alternate(contenders, before=dist.barrier)
        seconds[name] = {label: t / steps for label, t in turns.items()}
    if rank == 0:
        report(seconds)


def main() -> None:
    # Both sides keep freed memory. Otherwise page faults on new gradients
    # would cost some strategies more than their communication does.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**25)
    os.environ["MALLOC_TRIM_THRESHOLD_"] = str(2**31)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ports = {name: free_port() for name in sys.argv[1:] or STEPS_A_TURN}
    costep.spawn(partial(rank_main, ports), 2)

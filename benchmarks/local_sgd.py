"""Accuracy against traffic on Fashion-MNIST: `./dev bench local_sgd [NAME]`.

Four thread ranks talk through Gloo on loopback, as if each had its own host.
Traffic is what the kernel says that the process has written.
"""

import math
import os
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import costep
from benchmarks import fashion
from benchmarks.harness import record, table
from costep.averaging import (
    DiLoCoAverager,
    PeriodicModelAverager,
    post_local_sgd,
)

RANKS = 4
SEEDS = range(3)
WARM = {"warmup_steps": 16}
STEPS = 16 + 2304 + 1  # ten epochs, ending with an averaging
STRATEGIES = {
    "synchronous": (None, [1]),
    "post-local SGD": (partial(PeriodicModelAverager, **WARM), [16, 96]),
    "DiLoCo": (partial(DiLoCoAverager, **WARM), [16, 96]),
    "DiLoCo, streaming, int8": (
        partial(
            DiLoCoAverager, fragments=2, delay=2, compression="int8", **WARM
        ),
        [16, 96],
    ),
    "DiLoCo, sparse": (partial(DiLoCoAverager, compression="sparse"), [20, 80]),
}


def bytes_written() -> int:
    dist.barrier()
    lines = Path("/proc/self/io").read_text().splitlines()
    dist.barrier()
    return int(dict(line.split(": ") for line in lines)["wchar"])


def train(
    data: fashion.Samples, strategy: str, period: int, seed: int, _rank: int
) -> tuple[torch.nn.Module, float]:
    """The trained model, and the bytes that a rank has sent."""
    model = fashion.classifier(seed)
    ddp = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True
    )
    optimizer = costep.optim.AdamW(model.parameters(), fashion.RATE)
    if averager := STRATEGIES[strategy][0]:
        optimizer = post_local_sgd(
            ddp,
            optimizer,
            averager(period),
            post_local_gradient_allreduce=False,
        )
    before = bytes_written()
    for step, loss in enumerate(fashion.losses(ddp, data, seed, STEPS)):
        decay = (1 + math.cos(math.pi * step / STEPS)) / 2
        optimizer.param_groups[0]["lr"] = fashion.RATE * decay
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if averager:
        optimizer.synchronize()
    return model, (bytes_written() - before) / RANKS


def main() -> None:
    if not fashion.FOLDER.exists():
        print(f"\nThe local_sgd benchmark {fashion.MISSING}")
        return
    os.environ.update(COSTEP_BACKEND="gloo", GLOO_SOCKET_IFNAME="lo")
    training, test = fashion.read("train"), fashion.read("t10k")
    names = ["synchronous", *sys.argv[1:]] if sys.argv[1:] else list(STRATEGIES)
    series: dict[str, list[list[float]]] = {name: [] for name in names}
    rows = []
    for name in names:
        for period in STRATEGIES[name][1]:
            run = partial(train, training, name, period)
            results = [
                costep.spawn(partial(run, seed), RANKS, threads=True)[0]
                for seed in SEEDS
            ]
            scores = [fashion.accuracy(model, test) for model, _ in results]
            sent = statistics.mean(sent for _, sent in results) / 1e6
            mean, low, high = statistics.mean(scores), min(scores), max(scores)
            series[name].append([round(x, 2) for x in (sent, mean, low, high)])
            spread = f"{mean:.2f}% ({low:.2f} to {high:.2f})"
            saving = f"{series['synchronous'][0][0] / sent:.0f}x"
            rows.append([name, period, spread, f"{sent:.4g} MB", saving])
        record("local-sgd", name, series[name])
    header = ["Strategy", "Period", "Test accuracy", "Sent a rank", "Less by"]
    table(f"Fashion-MNIST, {RANKS} ranks, {len(SEEDS)} seeds", header, rows)

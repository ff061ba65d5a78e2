"""examples/distilgpt2.py on two processes, beside the stock Trainer.

The two take turns, each in a job of its own.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

from benchmarks.harness import PAGE, duration, mebibytes, ratio, table
from examples.distilgpt2 import make_trainer

STEPS, ROUNDS = 8, 2


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())
        self.memory = mebibytes("Pss")


def train(stock: bool, folder: Path) -> None:
    trainer = make_trainer(PAGE.read_text(), folder, STEPS, stock)
    trainer.add_callback(clock := Clock())
    loss = trainer.train().training_loss
    step = statistics.median(b - a for a, b in pairwise(clock.ends[1:]))
    if dist.get_rank() == 0:
        (folder / "result").write_text(f"{step} {clock.memory} {loss}")


def launch(name: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-m", "benchmarks.trainer", name, folder]
        command = ["costep-run", "-n", "2", *program]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return list(map(float, Path(folder, "result").read_text().split()))


def main() -> None:
    names = ["stock", "costep"]
    rounds = [[launch(name) for name in names] for _ in range(ROUNDS)]
    best = [min(runs) for runs in zip(*rounds, strict=True)]
    rows = [
        [name, duration(t), ratio(best[0][0], t), f"{m:.0f} MiB", f"{loss:.5f}"]
        for name, (t, m, loss) in zip(names, best, strict=True)
    ]
    header = ["Trainer", "Step", "Ratio", "Memory a rank", "Mean loss"]
    table("distilgpt2", header, rows)


if __name__ == "__main__":
    train(sys.argv[1] == "stock", Path(sys.argv[2]))

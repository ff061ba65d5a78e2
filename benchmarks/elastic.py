"""Two processes train the transformer, and one is killed every 15 seconds.

The peer is torchrun, which restarts PyTorch's DDP from its last checkpoint.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import duration, table

PERIOD, KILLS = 15, 3
CALM_SECONDS, CALM_ROUNDS = 6, 3
OURS = ["costep-run", "-n", "2", "--respawn", "9", sys.executable]
THEIRS = ["torchrun", "--standalone", "--local-addr=127.0.0.1"]
THEIRS += ["--nproc-per-node=2", "--max-restarts=9"]


class Step(NamedTuple):
    end: float
    start: float
    number: int
    process: int


def steps_in(folder: str) -> list[Step]:
    """Those that have been completed, in order."""
    return sorted(
        Step(float(end), float(start), int(number), int(file.stem))
        for file in Path(folder).glob("*.steps")
        for number, start, end in map(str.split, file.read_text().splitlines())
    )


class Outcome(NamedTuple):
    speed: float  # new steps a second
    usual_step: float  # in this very run, since a machine's speed wanders
    waits: list[float]  # how long after each kill training went on


def run(mode: str, seconds: float, kills: int = 0) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        launcher = THEIRS if mode == "torchrun" else OURS
        job = subprocess.Popen(
            [*launcher, "-m", "benchmarks.elastic_job", mode, folder],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stderr=subprocess.DEVNULL,
        )
        try:
            while len(steps_in(folder)) < 30:
                if job.poll() is not None:
                    sys.exit(f"the job '{mode}' has failed")
                time.sleep(0.2)
            first, moments = steps_in(folder)[-1], []
            for _ in range(kills):
                os.kill(steps_in(folder)[-1].process, signal.SIGKILL)
                moments.append(time.monotonic())
                time.sleep(seconds / kills)
            time.sleep(0 if kills else seconds)
            steps = steps_in(folder)
        finally:
            job.terminate()
            job.wait()
    last = max(steps, key=lambda step: step.number)
    waits = [min(s.start - t for s in steps if s.start > t) for t in moments]
    speed = (last.number - first.number) / (last.end - first.end)
    ends = sorted({step.number: step.end for step in steps}.values())
    usual_step = statistics.median(b - a for a, b in pairwise(ends))
    return Outcome(speed, usual_step, waits)


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    names = {
        "torchrun": "torchrun, DDP and `torch.save`",
        "plain": "costep, not elastic",
        "elastic": "`elastic.run`",
        "forking": "the same, newcomers having done their imports",
    }
    modes = list(names)[:3]
    rounds = [
        [run(mode, CALM_SECONDS).speed for mode in modes]
        for _ in range(CALM_ROUNDS)
    ]
    medians = map(statistics.median, zip(*rounds, strict=True))
    calm = dict(zip(modes, medians, strict=True))
    rows = []
    for mode, name in names.items():
        undisturbed = calm.get(mode, calm["elastic"])
        cells = [""] * 3
        if mode != "plain":
            speed, usual_step, waits = run(mode, PERIOD * KILLS, KILLS)
            share = f"{speed * usual_step:.0%}"
            cells = [f"{speed:.2f}", share, duration(statistics.median(waits))]
        rows.append([name, f"{undisturbed:.2f}", *cells])
    header = ["Job", "Steps a second", "With kills", "Share", "Goes on after"]
    table("A kill every 15 seconds", header, rows)

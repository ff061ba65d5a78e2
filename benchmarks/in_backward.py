"""The peak memory and the time of training with the optimizer in backward."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import costep.optim
from benchmarks.harness import alternate, duration, table

WIDTH, DEPTH, BATCH = 2048, 12, 32
PLACEMENTS = ["torch.optim, fused", "costep, in step()", "costep, in backward"]


def mebibytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def train(placement: str) -> tuple[float, float]:
    """The growth of the resident set at its peak, and the seconds a step."""
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # imports what every optimizer does
    before = mebibytes("VmRSS")
    layers = [
        m for _ in range(DEPTH) for m in (nn.Linear(WIDTH, WIDTH), nn.ReLU())
    ]
    model = nn.Sequential(*layers)
    x = torch.randn(BATCH, WIDTH)
    if placement == "torch.optim, fused":
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    elif placement == "costep, in step()":
        optimizer = costep.optim.AdamW(model.parameters())
    else:
        optimizer = costep.optim.apply_optimizer_in_backward(
            costep.optim.AdamW, model.parameters(), {}
        ).optimizer

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds = alternate({"step": step}, rounds=7)["step"]
    return mebibytes("VmHWM") - before, seconds


def main() -> None:
    context = multiprocessing.get_context("spawn")
    rows = []
    for placement in PLACEMENTS:
        with ProcessPoolExecutor(1, context) as fresh:
            peak, seconds = fresh.submit(train, placement).result()
        rows.append([placement, f"{peak:.0f} MiB", duration(seconds)])
    weights = DEPTH * WIDTH * (WIDTH + 1) * 4 / 2**20
    title = f"AdamW on {DEPTH} layers of width {WIDTH} ({weights:.0f} MiB)"
    table(title, ["Update", "Peak memory", "Training step"], rows)

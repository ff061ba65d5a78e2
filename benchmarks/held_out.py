"""The byte transformer's held-out loss against traffic: `./dev bench held_out`.

Four processes talk through Gloo, and each trains on its own quarter of the
text. Each strategy tries the same rates with one seed. That with the least
validation loss then runs with all three.
"""

import os
import statistics
from functools import partial

import torch
import torch.distributed as dist

import costep
from benchmarks import bible
from benchmarks.harness import table
from benchmarks.local_sgd import bytes_written
from costep.averaging import DiLoCoAverager
from examples.byte_transformer import Transformer

RANKS, ROWS = 4, 4
SEEDS = range(3)
PERIOD = 16
STEPS = 75 * PERIOD + 1
RATES = (0.0025, 0.005, 0.01, 0.02)
STRATEGIES = {
    "synchronous": None,
    "DiLoCo, sparse": partial(DiLoCoAverager, PERIOD, compression="sparse"),
}


def train(
    text: bible.Text, strategy: str, rate: float, seed: int
) -> tuple[float, float, int]:
    """The validation loss, the test loss, and the bytes that were sent."""
    rank = dist.get_rank()
    torch.manual_seed(seed)
    model = wrapped = Transformer()
    optimizer = costep.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    if averager := STRATEGIES[strategy]:
        optimizer = costep.optim.PostLocalSGDOptimizer(optimizer, averager())
    else:
        wrapped = costep.DistributedDataParallel(model)
    own = text.training.chunk(RANKS)[rank]
    generator = torch.Generator().manual_seed(seed * RANKS + rank)
    before = bytes_written()
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = rate * bible.schedule(step, STEPS)
        bible.bits(wrapped, bible.batch(own, ROWS, generator)).backward()
        optimizer.step()
        optimizer.zero_grad()
    sent = bytes_written() - before
    with torch.no_grad():
        losses = torch.stack([bible.bits(model, part) for part in text[1:]])
    dist.broadcast(losses, 0)
    return losses[0].item(), losses[1].item(), sent


def measure(_rank: int) -> list[list[object]]:
    text, rows, traffic = bible.read(), [], []
    for name in STRATEGIES:
        run = partial(train, text, name)
        first, rate = min((run(rate, SEEDS[0]), rate) for rate in RATES)
        results = [first, *(run(rate, seed) for seed in SEEDS[1:])]
        losses = [loss for _, loss, _ in results]
        traffic.append(first[2])
        rows.append(
            [
                name,
                rate,
                f"{statistics.mean(losses):.3f}"
                f" ({min(losses):.3f} to {max(losses):.3f})",
                f"{traffic[-1] / 1e6:.3g} MB",
                f"{traffic[0] / traffic[-1]:.0f}x",
            ]
        )
    return rows


def main() -> None:
    if not bible.is_installed():
        print(f"\nThe held_out benchmark {bible.MISSING}")
        return
    os.environ.update(COSTEP_BACKEND="gloo", GLOO_SOCKET_IFNAME="lo")
    header = ["Strategy", "Rate", "Bits a byte", "Sent a rank", "Less by"]
    rows = costep.spawn(measure, RANKS)[0]
    table(
        f"The byte transformer, {RANKS} ranks, {len(SEEDS)} seeds", header, rows
    )

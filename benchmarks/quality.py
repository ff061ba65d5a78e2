"""The byte transformer's held-out loss under four optimizers, in one process.

`./dev bench quality`. Each tries three rates, and that with the least
validation loss is shown. The clock stops while the loss is measured.
"""

import time

import torch

import costep
from benchmarks import bible
from benchmarks.harness import duration, record, table
from examples.byte_transformer import BATCH, Transformer

STEPS, EVERY = 600, 50
RATES = {"AdamW": (0.0015, 0.003, 0.006), "Muon": (0.005, 0.01, 0.02)}
OPTIMIZERS = {
    "AdamW": {},
    "AdamW, 8-bit state": {"state_dtype": torch.int8},
    "AdamW, bfloat16 with stochastic rounding": {"stochastic_rounding": True},
    "Muon": {},
}

# Steps, seconds and the test loss.
Curve = list[list[float]]


def train(text: bible.Text, name: str, rate: float) -> tuple[float, Curve]:
    """The final validation loss, and the way there."""
    torch.manual_seed(0)
    model = Transformer()
    options = {"weight_decay": 0.01, "max_grad_norm": 1.0} | OPTIMIZERS[name]
    # The weights are stored in bfloat16, but multiplied in float32.
    dtype = torch.bfloat16 if "bfloat16" in name else torch.float32
    params = dict(model.to(dtype).named_parameters())

    def forward(x: torch.Tensor) -> torch.Tensor:
        wide = {key: param.float() for key, param in params.items()}
        return torch.func.functional_call(model, wide, x)

    if name == "Muon":
        groups = costep.optim.muon_groups(
            model, exclude=[model.bytes, model.places]
        )
        optimizer = costep.optim.Muon(groups, **options)
    else:
        optimizer = costep.optim.AdamW(model.parameters(), **options)
    generator = torch.Generator().manual_seed(0)
    curve, seconds = [], 0.0
    for step in range(STEPS):
        start = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = rate * bible.schedule(step, STEPS)
        bible.bits(
            forward, bible.batch(text.training, BATCH, generator)
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds += time.perf_counter() - start
        if (step + 1) % EVERY == 0:
            with torch.no_grad():
                loss = bible.bits(forward, text.test).item()
            curve.append([step + 1, round(seconds, 2), round(loss, 3)])
    with torch.no_grad():
        return bible.bits(forward, text.validation).item(), curve


def main() -> None:
    if not bible.is_installed():
        print(f"\nThe quality benchmark {bible.MISSING}")
        return
    torch.set_num_threads(1)
    text, rows = bible.read(), []
    for name in OPTIMIZERS:
        (_, curve), rate = min(
            (train(text, name, rate), rate)
            for rate in RATES[name.partition(",")[0]]
        )
        record("quality", name, curve)
        rows.append([name, rate, curve[-1][2], duration(curve[-1][1])])
    header = ["Optimizer", "Rate", "Bits a byte", "Time"]
    table(f"The byte transformer, {STEPS} steps", header, rows)

"""Fine-tunes distilgpt2 with costep's AdamW and with PyTorch's, side by side.

    pip install transformers
    python examples/distilgpt2.py TEXT_FILE

The two runs differ only in where AdamW is imported from.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import costep.optim

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 20, 2, 64


def fine_tune(
    adamw: type[torch.optim.Optimizer], batches: torch.Tensor
) -> tuple[list[float], float]:
    """The losses, and the median seconds of an optimizer step."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = adamw(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses, seconds = [], []
    for tokens in batches:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text_file", type=Path)
    text = parser.parse_args().text_file.read_text()
    needed = STEPS * BATCH * LENGTH
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(text, truncation=True, max_length=needed).input_ids
    if len(tokens) < needed:
        sys.exit(f"the text has {len(tokens)} tokens, but {needed} are needed")
    batches = torch.tensor(tokens).view(STEPS, BATCH, LENGTH)

    theirs, their_time = fine_tune(torch.optim.AdamW, batches)
    ours, our_time = fine_tune(costep.optim.AdamW, batches)
    print("step  torch.optim  costep.optim")
    pairs = list(zip(theirs, ours, strict=True))
    for step, (their_loss, our_loss) in enumerate(pairs, 1):
        print(f"{step:4}  {their_loss:11.5f}  {our_loss:12.5f}")
    print(f"step()  {their_time * 1e3:6.0f} ms  {our_time * 1e3:9.0f} ms")
    print(
        f"largest difference in loss: {max(abs(a - b) for a, b in pairs):.1e}"
    )


if __name__ == "__main__":
    main()

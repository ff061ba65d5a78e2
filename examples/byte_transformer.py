"""Trains a small transformer to predict the next byte of any text file.

    torchrun --nproc-per-node 2 --max-restarts 3 byte_transformer.py TEXT DIR

Run it again and it resumes from the checkpoint in DIR, on any number of ranks.
byte_transformer.cpp is the same program, and each resumes the other.
"""

import argparse
import math
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import costep
from costep import checkpoint

CONTEXT, WIDTH, HEADS, LAYERS = 64, 64, 4, 2
BATCH = 16  # over all ranks
WARM_UP = 20
SAVE_EVERY = 20


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Parameter(0.02 * torch.randn(256, WIDTH))
        self.places = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = F.embedding(text, self.bytes) + self.places[: text.size(1)]
        return F.linear(self.norm(self.blocks(x)), self.bytes)


def rate(step: int) -> float:
    """Rises, and then falls in a way that needs no knowledge of the end."""
    return min((step + 1) / WARM_UP, math.sqrt(WARM_UP / (step + 1)))


@torch.no_grad()
def continuation(model: Transformer, text: torch.Tensor) -> str:
    for _ in range(200):
        odds = (model(text[None, -CONTEXT:])[0, -1] / 0.7).softmax(0)
        text = torch.cat([text, odds.multinomial(1)])
    shown = bytes(byte if byte >= 32 else 32 for byte in text.tolist())
    return shown.decode(errors="replace")


def train(text: torch.Tensor, directory: Path, steps: int) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = Transformer()
    ddp = costep.DistributedDataParallel(model)
    optimizer = costep.optim.AdamW(model.parameters(), 4e-3, max_grad_norm=1.0)
    ddp.fuse_optimizer(optimizer)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    sampler = torch.Generator().manual_seed(0)  # alike on all ranks

    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "sampler": checkpoint.PerRank(sampler, "first"),
    }
    if checkpoint.exists(directory):
        checkpoint.load(state, directory)
        if rank == 0:
            print(f"resumed after step {scheduler.last_epoch}", flush=True)

    windows = text.unfold(0, CONTEXT + 1, 1)
    first, start = scheduler.last_epoch, time.monotonic()
    for step in range(first + 1, steps + 1):
        rows = torch.randint(len(windows), (BATCH,), generator=sampler)
        own = windows[rows[rank::size]].long()
        logits = ddp(own[:, :-1]).flatten(0, 1)
        loss = F.cross_entropy(logits, own[:, 1:].flatten(), reduction="sum")
        loss = loss * size / (BATCH * CONTEXT)  # the ranks' shares may differ
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % SAVE_EVERY == 0 or step == steps:
            checkpoint.save(state, directory)
            mean = costep.functional.all_reduce(loss.detach(), "avg").item()
            speed = (step - first) / (time.monotonic() - start)
            if rank == 0:
                print(
                    f"step {step}/{steps}  {mean / math.log(2):.3f} bits a byte"
                    f"  {speed:.0f} steps/s  saved",
                    flush=True,
                )
    if rank == 0:
        print(continuation(model, text[:16].long()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("steps", type=int, nargs="?", default=1000)
    args = parser.parse_args()
    try:
        data = bytearray(args.text.read_bytes())
    except OSError as error:
        parser.error(str(error))
    if len(data) <= CONTEXT:
        parser.error(f"{args.text} must have more than {CONTEXT} bytes")
    if args.steps < 1:
        parser.error("steps must be at least 1")
    dist.init_process_group("costep")
    if dist.get_world_size() > BATCH:
        parser.error(f"a batch has work for at most {BATCH} ranks")
    train(torch.frombuffer(data, dtype=torch.uint8), args.directory, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

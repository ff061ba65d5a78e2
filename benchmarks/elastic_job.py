"""The transformer's endless training, for the benchmark `elastic`.

    python -m benchmarks.elastic_job plain|elastic|forking|torchrun FOLDER

Each process notes the index, the start and the end of its steps, in a file that
has its id for a name.
"""

import os
import sys
import time
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import keep_freed_memory

BATCH = torch.randn(64, 8, 256)  # divided among the ranks that there are
STEPS_A_SAVE = 20
LR = 1e-6


def transformer() -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024)
    return torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def step(state: dict[str, Any], index: int, group: dist.ProcessGroup) -> None:
    start = time.monotonic()
    x = BATCH.chunk(group.size(), 1)[group.rank()]
    state["model"](x).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    with Path(sys.argv[2], f"{os.getpid()}.steps").open("a") as notes:
        print(index, start, time.monotonic(), file=notes)


def restart_from(file: Path) -> None:
    """With PyTorch alone."""
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(
        transformer(), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    first = 0
    if file.exists():
        first, weights, moments = torch.load(file)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for index in count(first):
        step({"model": model, "optimizer": optimizer}, index, dist.group.WORLD)
        if (index + 1) % STEPS_A_SAVE == 0 and rank == 0:
            saved = index + 1, model.state_dict(), optimizer.state_dict()
            torch.save(saved, draft := file.with_suffix(".new"))
            draft.replace(file)


def train(mode: str) -> None:
    import costep

    def build(_group: object) -> dict[str, Any]:
        model = costep.DistributedDataParallel(transformer())
        optimizer = costep.optim.AdamW(model.parameters(), LR)
        model.fuse_optimizer(optimizer)
        return {"model": model, "optimizer": optimizer}

    if mode == "plain":
        dist.init_process_group("costep")
        state = build(None)
        for index in count():
            step(state, index, dist.group.WORLD)
    if mode == "forking":  # a newcomer has done its imports
        costep.optim.SGD([torch.zeros(1)]).step()
        while os.fork():
            os.wait()
    costep.elastic.run(build, step, steps=10**9)


if __name__ == "__main__":
    keep_freed_memory(True)
    if sys.argv[1] == "torchrun":
        restart_from(Path(sys.argv[2], "checkpoint"))
    else:
        train(sys.argv[1])

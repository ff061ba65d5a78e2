"""Fits a function on whichever ranks are alive.

    costep-run -n 3 --respawn 4 python examples/elastic.py [--crash]

Kill any rank while it runs, or let --crash do that. The loss is the same.
"""

import os
import signal
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import costep

torch.manual_seed(0)
INPUTS = torch.randn(1000, 8)
TARGETS = INPUTS.sum(1, keepdim=True).sin()
BATCHES = costep.elastic.Batches(len(INPUTS), batch_size=50)


def build(group: dist.ProcessGroup) -> dict[str, Any]:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    model = costep.DistributedDataParallel(net, process_group=group)
    optimizer = costep.optim.AdamW(model.parameters(), lr=0.003)
    model.fuse_optimizer(optimizer)
    return {"model": model, "optimizer": optimizer}


def step(state: dict[str, Any], index: int, group: dist.ProcessGroup) -> None:
    if "--crash" in sys.argv and index == 200 and group.rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    indices, weight = BATCHES.share(index, group)
    outputs = state["model"](INPUTS[indices])
    (nn.functional.mse_loss(outputs, TARGETS[indices]) * weight).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


last = costep.elastic.run(build, step, steps=500)
if dist.get_rank() == 0:
    with torch.no_grad():
        loss = nn.functional.mse_loss(last["model"](INPUTS), TARGETS)
    print(f"loss {loss:.5f}")

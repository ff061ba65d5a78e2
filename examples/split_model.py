"""Trains a model whose halves live on two other workers.

costep-run -n 3 python examples/split_model.py
"""

import os

import torch
from torch import nn

from costep import autograd, rpc
from costep.optim import DistributedOptimizer


def layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs)
    )


def train() -> None:
    first = rpc.RemoteModule("worker1", layer, args=(4, 16))
    second = rpc.RemoteModule("worker2", layer, args=(16, 1))
    params = first.remote_parameters() + second.remote_parameters()
    optimizer = DistributedOptimizer(torch.optim.Adam, params, lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
    losses = []
    for _ in range(300):
        x = torch.randn(64, 4)
        with autograd.context() as context_id:
            loss = (second(first(x)) - x[:, :1] * x[:, 1:2]).square().mean()
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        scheduler.step()
        losses.append(loss.item())
    print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    torch.manual_seed(int(os.environ["RANK"]))
    rpc.init_rpc(f"worker{os.environ['RANK']}")
    if rpc.get_worker_info().id == 0:
        train()
    rpc.shutdown()

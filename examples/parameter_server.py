"""Several trainers share a sparse embedding that lives on a server.

costep-run -n 3 python examples/parameter_server.py
"""

import os

import torch

from costep import autograd, rpc
from costep.optim import DistributedOptimizer

ROWS, WIDTH = 1000, 8


def train(embedding: rpc.RemoteModule) -> str:
    """Runs on each trainer, at its own pace. Only the rows it uses change."""
    params = embedding.remote_parameters()
    optimizer = DistributedOptimizer(torch.optim.Adagrad, params, lr=0.5)
    losses = []
    for _ in range(200):
        ids = torch.randint(ROWS, (128,))
        target = torch.sin(ids[:, None] * torch.arange(WIDTH))
        with autograd.context() as context_id:
            loss = (embedding(ids) - target).square().mean()
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        losses.append(loss.item())
    name = rpc.get_worker_info().name
    return f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f}"


if __name__ == "__main__":
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(rank)
    rpc.init_rpc(f"trainer{rank}" if rank else "server")
    if rank == 0:
        embedding = rpc.RemoteModule(
            "server", torch.nn.Embedding, (ROWS, WIDTH), {"sparse": True}
        )
        runs = [rpc.rpc_async(to, train, (embedding,)) for to in range(1, size)]
        print(*torch.futures.wait_all(runs), sep="\n")
    rpc.shutdown()

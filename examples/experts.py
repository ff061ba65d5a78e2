"""A mixture of experts: each rank holds one, and tokens travel to theirs.

Run it with `./dev run python examples/experts.py`.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

import costep
from costep.functional import all_gather_single, all_reduce, all_to_all_single

WIDTH = 8


def through_experts(
    expert: nn.Module, tokens: Tensor, choice: Tensor
) -> tuple[Tensor, int]:
    """Applies rank choice[i]'s expert to token i. Also counts the arrivals."""
    order = choice.argsort(stable=True)
    counts = choice.bincount(minlength=dist.get_world_size())
    sent, received = counts.tolist(), all_to_all_single(counts).tolist()
    arrived = all_to_all_single(tokens[order], received, sent)
    returned = all_to_all_single(expert(arrived), sent, received)
    return returned[order.argsort()], len(arrived)


def train(rank: int) -> None:
    torch.manual_seed(rank)
    expert = nn.Sequential(
        nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH)
    )
    optimizer = costep.optim.AdamW(expert.parameters(), lr=0.01)
    for step in range(201):
        # Two kinds of token among three ranks, so the last expert gets none.
        tokens = torch.randn(64, WIDTH)
        choice = (tokens[:, 0] > 0).long()
        target = torch.where(choice[:, None] == 0, tokens.flip(1), -tokens)

        output, load = through_experts(expert, tokens, choice)
        loss = nn.functional.mse_loss(output, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step % 50 == 0:
            mean = all_reduce(loss.detach(), "avg")
            loads = all_gather_single(torch.tensor([load])).tolist()
            if rank == 0:
                print(f"step {step:3}  loss {mean:.4f}  tokens", *loads)


if __name__ == "__main__":
    costep.spawn(train, 3, threads=True)

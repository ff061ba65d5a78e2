"""A small problem, and its answer from one process with PyTorch alone."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# A large epsilon keeps Adam from magnifying the rounding of small gradients.
OPTIONS: dict[str, Any] = {"lr": 1e-2, "eps": 1e-3}
TOLERANCE = 2e-5  # against steps of about 1e-2

WARM_UP, PERIOD = 2, 3


def _random(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def layer(index: int) -> nn.Module:
    """The first or the second half of the model."""
    linear = nn.Linear(*[(12, 37), (37, 5)][index])
    with torch.no_grad():
        for place, param in enumerate(linear.parameters()):
            param.copy_(_random(2 * index + place, *param.shape) / 4)
    return nn.Sequential(linear, nn.Tanh())


def model() -> nn.Module:
    return nn.Sequential(layer(0), layer(1))


def loss(net: Any, step: int, rank: int) -> Tensor:
    batch = _random(1000 * step + rank + 10, 4, 17)
    return nn.functional.mse_loss(net(batch[:, :12]), batch[:, 12:])


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def moments(optimizer: torch.optim.Optimizer) -> Tensor:
    params = optimizer.param_groups[0]["params"]
    names = ("exp_avg", "exp_avg_sq")
    return flat(optimizer.state[p][name] for p in params for name in names)


def differs(got: Tensor, expected: Tensor) -> bool:
    return not (got - expected).abs().max() <= TOLERANCE


def hierarchy(size: int) -> dict[int, int]:
    return {2: 2, 4: size}


def averaged_ranks(placement: str, step: int, size: int) -> int:
    """How many ranks average their models at the end of a step, or 0."""
    if placement == "hierarchical":
        levels = hierarchy(size).items()
        return max(ranks * (step % period == 0) for period, ranks in levels)
    if placement in ("post-local", "DiLoCo") and step >= WARM_UP:
        return size * ((step - WARM_UP) % PERIOD == 0)
    return 0


class _DiLoCo:
    """The default outer rule, with a delay of one step."""

    def __init__(self, start: Tensor) -> None:
        self.weights = start.clone()
        self.outer = torch.optim.SGD([self.weights], 0.7, 0.9, nesterov=True)

    def after_step(self, replicas: Tensor, turn: bool) -> Tensor:
        if turn:
            self.weights.grad = self.weights - replicas.mean(0)
        elif self.weights.grad is not None:
            self.outer.step()
            self.outer.zero_grad()
            return (replicas + self.weights) / 2
        return replicas


class Answer(NamedTuple):
    """The state after a step, with a row for each replica."""

    weights: Tensor
    moments: Tensor


@functools.cache
def answers(placement: str, size: int, steps: int) -> list[Answer]:
    size = 1 if placement == "on the owner" else size
    local_from = {"post-local": WARM_UP, "hierarchical": 0, "DiLoCo": 0}
    nets = [model() for _ in range(size)]
    optimizers = [torch.optim.AdamW(n.parameters(), **OPTIONS) for n in nets]
    diloco: _DiLoCo | None = None
    history = []
    for step in range(steps):
        grads = [
            torch.autograd.grad(loss(net, step, rank), list(net.parameters()))
            for rank, net in enumerate(nets)
        ]
        if step < local_from.get(placement, steps):
            columns = zip(*grads, strict=True)
            grads = [tuple(torch.stack(c).mean(0) for c in columns)] * size
        for net, optimizer, own in zip(nets, optimizers, grads, strict=True):
            for param, grad in zip(net.parameters(), own, strict=True):
                param.grad = grad
            optimizer.step()

        weights = torch.stack([flat(net.parameters()) for net in nets])
        together = averaged_ranks(placement, step, size)
        if diloco:
            weights = diloco.after_step(weights, together > 0)
        elif together:
            means = weights.view(size // together, together, -1).mean(1)
            weights = means.repeat_interleave(together, 0)
            diloco = _DiLoCo(weights[0]) if placement == "DiLoCo" else None
        for net, row in zip(nets, weights, strict=True):
            nn.utils.vector_to_parameters(row.clone(), net.parameters())
        state = torch.stack([moments(each) for each in optimizers])
        history.append(Answer(weights, state))
    return history

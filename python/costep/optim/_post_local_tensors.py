"""The tensors that a PostLocalSGDOptimizer hands to its averager."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from costep import _averaging
from costep.optim._optimizer import Optimizer, params_of

# State that follows from the number of steps, and so has no useful mean.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
_MASTER = "master_weight"


def _shared_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The buffers, less those that DDP was told each rank keeps for itself."""
    ignored = {
        f"{prefix}.{name}".removeprefix(".")
        for prefix, part in module.named_modules()
        for name in vars(part).get("_ddp_params_and_buffers_to_ignore", ())
    }
    return {
        name: buffer
        for name, buffer in module.named_buffers()
        if name not in ignored
    }


def buffers_by_name(
    buffers: torch.nn.Module | Iterable[torch.Tensor],
) -> dict[str, torch.Tensor]:
    named: Iterable[tuple[object, torch.Tensor]]
    if isinstance(buffers, torch.nn.Module):
        named = _shared_buffers(buffers).items()
    else:
        named = enumerate(buffers)
    return {f"buffer {name}": buffer for name, buffer in named}


def moments_by_name(optim: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    ours = isinstance(optim, Optimizer)
    skipped = _COUNTERS | {_MASTER} if ours else _COUNTERS
    return {
        f"{name} of parameter {index}": value
        for index, param in enumerate(params_of(optim))
        for name, value in optim.state.get(param, {}).items()
        if isinstance(value, torch.Tensor) and name not in skipped
    }


@contextmanager
def exact_groups(
    optim: torch.optim.Optimizer,
) -> Iterator[list[dict[str, Any]]]:
    """The groups, with master weights in place of rounded parameters."""
    stand_ins = []

    def exact(param: torch.Tensor) -> torch.Tensor:
        master = optim.state.get(param, {}).get(_MASTER)
        stand_ins.append(_averaging.StandIn(param, master))
        tensor = stand_ins[-1].tensor
        if tensor is not param:
            # PyTorch's averagers skip what has no gradient.
            tensor.grad_dtype = None
            tensor.grad = param.grad
        return tensor

    ours = isinstance(optim, Optimizer)
    yield [
        group | {"params": list(map(exact, group["params"]))}
        if ours and group.get("master_weights")
        else group
        for group in optim.param_groups
    ]
    for stand_in in stand_ins:
        stand_in.write_back()

"""The tensors that a PostLocalSGDOptimizer hands to its averager."""

from collections.abc import Iterable

import torch

from costep.optim._optimizer import params_of
from costep.optim._shards import COUNTERS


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
    """The moments of an optimizer that is not costep's."""
    return {
        f"{name} of parameter {index}": value
        for index, param in enumerate(params_of(optim))
        for name, value in optim.state.get(param, {}).items()
        if isinstance(value, torch.Tensor) and name not in COUNTERS
    }

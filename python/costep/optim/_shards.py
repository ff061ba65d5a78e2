"""The step over DTensors: the fused kernels update each one's local shard.

The optimizer's dicts hold DTensors, as PyTorch's do. For each step the compiled
module is shown the same dicts with their shards.
"""

import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from costep import _groups, _optim
from costep._dtensor import divided_like, is_dtensor, local, sharded_dims
from costep._errors import UsageError

# State that follows from the number of steps, and is alike on all ranks.
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})

# The process groups over which a parameter is sharded.
_Kind = tuple[dist.ProcessGroup, ...]


def can_step(optimizer: Any) -> bool:
    """Whether there are DTensors, and each update needs only a shard."""
    groups = optimizer.param_groups
    return any(is_dtensor(p) for g in groups for p in g["params"]) and not any(
        group.get("rule", optimizer._rule) in ("Muon", "Adafactor")
        or group.get("state_dtype") is torch.int8
        or group.get("differentiable")
        for group in groups
    )


@torch.no_grad()
def step(
    optimizer: Any,
    grads: Sequence[torch.Tensor | None] | None,
    scale: torch.Tensor | None = None,
    found_inf: torch.Tensor | None = None,
) -> _optim.Result:
    """Without `grads`, it takes each `.grad`."""
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    grads = [param.grad for param in params] if grads is None else grads
    if len(grads) != len(params):
        raise UsageError(
            f"expected {len(params)} gradients, but got {len(grads)}"
        )
    states = optimizer.state
    shards = {param: local(param).detach() for param in params}
    shown = {
        shard: {name: local(each) for name, each in states[param].items()}
        for param, shard in shards.items()
        if param in states
    }
    view = SimpleNamespace(
        param_groups=[
            group | {"params": [shards[param] for param in group["params"]]}
            for group in groups
        ],
        state=shown,
    )
    kinds: dict[_Kind, int] = {}
    numbers = []
    if any(group.get("max_grad_norm") for group in groups):
        numbers = [kinds.setdefault(_kind(p), len(kinds)) for p in params]
    result: _optim.Result = optimizer._mirror.step_shards(
        view,
        list(map(_local_gradient, params, grads)),
        numbers,
        partial(
            _norm, list(kinds), optimizer.grad_norm_group, params[0].device
        ),
        scale,
        found_inf,
    )
    for param, shard in shards.items():
        if shard in shown:
            _publish(shown[shard], states[param], param)
    torch.autograd.graph.increment_version(
        [p for p, g in zip(params, grads, strict=True) if g is not None]
    )
    return result


def _local_gradient(param: Any, grad: Any) -> torch.Tensor | None:
    if grad is None or not is_dtensor(param):
        return grad  # type: ignore[no-any-return]
    if not is_dtensor(grad):
        raise UsageError("the gradient of a DTensor must be a DTensor")
    if grad.placements != param.placements:
        grad = grad.redistribute(param.device_mesh, param.placements)
    shard: torch.Tensor = local(grad)
    return shard


def _kind(param: Any) -> _Kind:
    if not is_dtensor(param) or param.device_mesh.get_coordinate() is None:
        return ()
    return tuple(map(param.device_mesh.get_group, sharded_dims(param)))


def _norm(
    kinds: list[_Kind], stages: Any, device: torch.device, squares: list[float]
) -> float:
    """Each kind's squares add up over its groups, and then over the stages."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for groups, square in zip(kinds, squares, strict=True):
        part = torch.full_like(total, square)
        for group in groups:
            dist.all_reduce(part, group=group)
        total += part
    if stages is not None:
        dist.all_reduce(total, group=_groups.process_group(stages))
    return math.sqrt(total.item())


def _publish(shown: dict[str, Any], state: dict[str, Any], param: Any) -> None:
    for name in state.keys() - shown.keys():
        del state[name]
    for name, value in shown.items():
        if name not in state or value is not local(state[name]):
            divides = is_dtensor(param) and name not in COUNTERS
            state[name] = divided_like(param, value) if divides else value

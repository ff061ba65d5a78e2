"""How a DTensor is divided, and its part on this rank."""

import sys
from itertools import product
from typing import Any, TypeGuard

import torch
import torch.distributed as dist

from costep._errors import UsageError

# Along one dimension: where a run starts in the whole tensor, its length, and
# where it starts in the local one.
_Run = tuple[int, int, int]

_known_runs: dict[Any, list[_Run]] = {}


def is_dtensor(value: object) -> TypeGuard[Any]:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import
    return isinstance(value, getattr(module, "DTensor", ()))


def local(value: Any) -> Any:
    """The shard of a DTensor, in its own memory. Anything else is returned."""
    return value._local_tensor if is_dtensor(value) else value


def sharded_dims(tensor: Any) -> list[int]:
    """The dimensions of its mesh along which the ranks hold different parts."""
    if any(each.is_partial() for each in tensor.placements):
        raise UsageError(
            "a DTensor has a Partial placement, so no rank holds its values; "
            "redistribute it first"
        )
    return [
        dim
        for dim, each in enumerate(tensor.placements)
        if not each.is_replicate() and tensor.device_mesh.size(dim) > 1
    ]


def divided_like(model: Any, shard: torch.Tensor) -> torch.Tensor:
    """A DTensor like `model`, with `shard` as this rank's part."""
    whole: torch.Tensor = dist.tensor.DTensor.from_local(
        shard.to(model.device),
        model.device_mesh,
        model.placements,
        shape=model.shape,
        stride=model.stride(),
    )
    return whole


def cut_like(model: Any, whole: torch.Tensor) -> torch.Tensor:
    """A DTensor like `model`, from values that every rank has."""
    cut: torch.Tensor = dist.tensor.distribute_tensor(
        whole, model.device_mesh, model.placements, src_data_rank=None
    )
    return cut


def local_part(
    tensor: Any,
) -> tuple[torch.Tensor, list[tuple[Any, ...]], str] | None:
    """The shard, its boxes and owners, as in checkpoint/io/distributed.h."""
    if not is_dtensor(tensor):
        return None
    mesh, dims = tensor.device_mesh, sharded_dims(tensor)
    place = mesh.get_coordinate()
    if place is None:
        raise UsageError("this rank is not in the mesh of one of its DTensors")
    owners = mesh.mesh[
        tuple(slice(None) if d in dims else at for d, at in enumerate(place))
    ]
    runs = [_runs(tensor, dim) for dim in range(tensor.ndim)]
    cells = [tuple(zip(*cell, strict=True)) for cell in product(*runs) if cell]
    names = str(owners.flatten().tolist()) if dims else ""
    return local(tensor).detach(), cells, names


def _runs(tensor: Any, dim: int) -> list[_Run]:
    """The consecutive indices that this rank holds along one dimension.

    PyTorch divides the indices themselves, so this follows any placement.
    """
    mesh, size = tensor.device_mesh, tensor.size(dim)
    placements = tuple(
        each if getattr(each, "dim", None) == dim else dist.tensor.Replicate()
        for each in tensor.placements
    )
    key = (size, placements, tuple(mesh.shape), tuple(mesh.get_coordinate()))
    if key not in _known_runs:
        indices = torch.arange(size).view([1] * dim + [size])
        own = dist.tensor.distribute_tensor(
            indices, mesh, placements, src_data_rank=None
        )
        runs: list[_Run] = []
        for at, index in enumerate(local(own).flatten().tolist()):
            if runs and runs[-1][0] + runs[-1][1] == index:
                runs[-1] = (runs[-1][0], runs[-1][1] + 1, runs[-1][2])
            else:
                runs.append((index, 1, at))
        _known_runs[key] = runs
    return _known_runs[key]

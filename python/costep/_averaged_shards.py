"""Averaging of replicas that are each sharded: a rank averages its shards."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from costep import _comm, _groups
from costep._dtensor import (
    cut_like,
    divided_like,
    is_dtensor,
    local,
    local_part,
)
from costep._errors import UsageError

Extras = dict[str, torch.Tensor] | None


class Shards:
    """Gives the compiled module the local parts of DTensors."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._checked: list[Any] = []

    def of(
        self, params: list[torch.Tensor], extras: Extras
    ) -> tuple[list[torch.Tensor], Extras]:
        """Every rank calls this. They must hold the same parts."""
        divided: list[Any] = [each for each in params if is_dtensor(each)]
        if extras is not None:
            extras = {name: local(each) for name, each in extras.items()}
        if not divided:
            return params, extras
        layouts = [(p.shape, p.device_mesh, p.placements) for p in divided]
        if layouts != self._checked:
            self._require_same_parts(divided)
            self._checked = layouts
        shards = {
            id(p): local(p).detach().requires_grad_(p.requires_grad)
            for p in divided
        }
        return [shards.get(id(param), param) for param in params], extras

    def _require_same_parts(self, params: list[Any]) -> None:
        boxes = [part[1] for part in map(local_part, params) if part]
        digest = hashlib.sha256(repr(boxes).encode()).digest()
        own = torch.tensor(list(digest), dtype=torch.uint8, device="cpu")
        for each in _comm.all_gather(own, _groups.native(self._group)):
            if not torch.equal(each, own):
                raise UsageError(
                    "the ranks that average hold different shards of the "
                    "model; give the averager the process group that joins "
                    'the replicas, such as mesh["replica"].get_group()'
                )


def divided(tracks: Sequence[Any], params: Sequence[Any]) -> list[Any]:
    """DiLoCo's state by parameter, in DTensors where that is one."""

    def wrap(param: Any, value: torch.Tensor) -> torch.Tensor:
        fits = value.shape == local(param).shape
        return divided_like(param, value) if fits else value

    return list(_mapped(wrap, tracks, params))


def undivided(tracks: Sequence[Any], params: Sequence[Any]) -> list[Any]:
    """The reverse. It also cuts what has been loaded whole."""

    def cut(param: Any, value: torch.Tensor) -> torch.Tensor:
        is_whole = not is_dtensor(value) and value.shape == param.shape
        return cut_like(param, value) if is_whole else value

    return [
        _visit(lambda _, value: local(value), None, track)
        for track in _mapped(cut, tracks, params)
    ]


def _mapped(change: Any, tracks: Sequence[Any], params: Sequence[Any]) -> Any:
    changed = [
        _visit(change, param, track) if is_dtensor(param) else track
        for track, param in zip(tracks, params, strict=False)
    ]
    return [*changed, *tracks[len(changed) :]]


def _visit(change: Any, param: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _visit(change, param, value[key]) for key in value}
    is_array = torch.is_tensor(value) and value.ndim > 0
    return change(param, value) if is_array else value

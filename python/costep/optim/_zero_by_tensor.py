"""ZeroRedundancyOptimizer over a class that costep has no rule for."""

from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import StateDict

from costep import _groups, _parallel
from costep._errors import UsageError
from costep.optim._loading import check_group_sizes
from costep.optim._optimizer import params_of

_Group = dict[str, Any]


def _options_of(optimizer: torch.optim.Optimizer) -> list[_Group]:
    return [_options(group) for group in optimizer.param_groups]


def _options(group: _Group) -> _Group:
    lists = ("params", "param_names")
    return {name: value for name, value in group.items() if name not in lists}


class ByTensor:
    """Any optimizer, over the whole tensors that this rank owns."""

    def __init__(self, zero: Any, optimizer_class: Any) -> None:
        if any(group.get("max_grad_norm") for group in zero.param_groups):
            raise UsageError(
                f"{optimizer_class.__qualname__} is divided by whole tensors, "
                "so max_grad_norm would see only some; use clip_grad_norm_"
            )
        self._zero, self._rank = zero, zero.rank
        self._tensors = _parallel.TensorOwners(
            _groups.native(zero.process_group)
        )
        self._owners = self._tensors.add(params_of(zero))
        self.joiner = self._tensors.joiner
        self._whole: dict[int, Any] | None = None
        self.optim: torch.optim.Optimizer = optimizer_class(
            self._own_groups(zero.param_groups), **zero.defaults
        )

    def _own_groups(self, groups: list[_Group]) -> list[_Group]:
        owners, rank = iter(self._owners), self._rank
        return [
            _options(group)
            | {"params": [p for p in group["params"] if next(owners) == rank]}
            for group in groups
        ]

    def follow(self) -> None:
        _copy_options(self.optim, self._zero)
        self._whole = None

    def step(self, **kwargs: Any) -> Any:
        zero = self._zero
        if (root := self._tensors.begin_step()) is not None:
            # The options of the idle ranks are stale, and may be any objects.
            group, options = zero.process_group, _options_of(zero)
            root = dist.get_global_rank(group, root)
            dist.broadcast_object_list(options, root, group, zero.join_device)
            for own, roots in zip(zero.param_groups, options, strict=True):
                own.update(roots)
        _copy_options(zero, self.optim)
        loss = self.optim.step(**kwargs)
        self.follow()
        self._tensors.publish()
        return loss

    def zero_grad(self, set_to_none: bool) -> None:
        torch.optim.Optimizer.zero_grad(self._zero, set_to_none)

    def add_param_group(self, group: _Group) -> None:
        zero = self._zero
        torch.optim.Optimizer.add_param_group(zero, group)
        try:
            self._owners += self._tensors.add(zero.param_groups[-1]["params"])
        except UsageError:
            zero.param_groups.pop()
            raise
        self.optim.add_param_group(self._own_groups(zero.param_groups)[-1])
        self._whole = None

    def consolidate_state_dict(self, to: int | None) -> None:
        zero = self._zero
        if to is not None and not 0 <= to < zero.world_size:
            raise UsageError(f"there is no rank {to} among {zero.world_size}")
        owners = enumerate(self._owners)
        indices = [index for index, owner in owners if owner == self._rank]
        states = self.optim.state_dict()["state"]
        own = {indices[key]: state for key, state in states.items()}
        group, receives = zero.process_group, to in (None, self._rank)
        parts: list[Any] = [None] * zero.world_size
        if to is None:
            dist.all_gather_object(parts, own, group)
        else:
            root = dist.get_global_rank(group, to)
            dist.gather_object(own, parts if receives else None, root, group)
        if receives:
            whole = {key: part[key] for part in parts for key in part}
            self._whole = dict(sorted(whole.items()))

    def state_dict(self) -> StateDict:
        if self._whole is None:
            raise UsageError(
                "this rank holds only a shard of the optimizer's state; call "
                f"consolidate_state_dict(to={self._rank}) on every rank first"
            )
        saved = torch.optim.Optimizer.state_dict(self._zero)
        return saved | {"state": self._whole}

    def load_state_dict(self, saved: StateDict) -> None:
        check_group_sizes(self._zero, saved)
        groups = self._own_groups(saved["param_groups"])
        keys = {key for group in groups for key in group["params"]}
        state = {k: v for k, v in saved["state"].items() if k in keys}
        self.optim.load_state_dict({"state": state, "param_groups": groups})


def _copy_options(
    source: torch.optim.Optimizer, target: torch.optim.Optimizer
) -> None:
    for group, options in zip(
        target.param_groups, _options_of(source), strict=True
    ):
        group.update(options)

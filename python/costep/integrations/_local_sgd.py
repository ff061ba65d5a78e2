"""Local SGD as an argument, which can be made before the ranks have met."""

import inspect
from typing import Any, ClassVar

import torch

from costep.averaging import (
    DiLoCoAverager,
    PeriodicModelAverager,
    post_local_sgd,
)
from costep.optim import PostLocalSGDOptimizer

_OF_SETUP = (
    "post_local_gradient_allreduce",
    "average_buffers",
    "average_state",
)


class PostLocalSGD:
    """Averages the model every `period` steps, after `warmup_steps`.

    Between averagings only the ranks of a host average their gradients. The
    `options` are those of `costep.averaging.post_local_sgd`, except `subgroup`.
    """

    _averager: ClassVar[type] = PeriodicModelAverager

    def __init__(
        self, period: int, warmup_steps: int = 0, **options: Any
    ) -> None:
        self._setup = {k: options.pop(k) for k in _OF_SETUP if k in options}
        self._schedule = {"period": period, "warmup_steps": warmup_steps}
        self._schedule |= options
        inspect.signature(self._averager).bind(**self._schedule)

    def _wrap(
        self, wrapper: Any, optimizer: torch.optim.Optimizer, is_first: bool
    ) -> PostLocalSGDOptimizer:
        group = wrapper.process_group
        averager = self._averager(process_group=group, **self._schedule)
        if is_first:
            return post_local_sgd(wrapper, optimizer, averager, **self._setup)
        moments = self._setup.get("average_state", False)
        return PostLocalSGDOptimizer(optimizer, averager, average_state=moments)


class DiLoCo(PostLocalSGD):
    """The same with an outer optimizer.

    The `options` also take those of `costep.averaging.DiLoCoAverager`.
    """

    _averager = DiLoCoAverager

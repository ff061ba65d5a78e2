"""The averaging itself, and the base class of the schedules.

They are public in costep.averaging, and lie here since optimizers need them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from costep import _averaging, _groups
from costep._averaged_shards import Extras, Shards

Params = Iterable[torch.Tensor] | Iterable[Mapping[str, Any]]


def flatten(params: Params) -> list[torch.Tensor]:
    """The tensors among parameters, or in parameter groups."""
    if isinstance(params, torch.Tensor):
        return [params]
    tensors: list[torch.Tensor] = []
    for item in params:
        if isinstance(item, torch.Tensor):
            tensors.append(item)
        elif isinstance(item, Mapping):
            tensors += flatten(item["params"])
        else:
            raise TypeError(
                "expected parameters or parameter groups, but got a "
                + type(item).__name__
            )
    return tensors


def average_parameters(
    params: Params,
    process_group: dist.ProcessGroup | None = None,
    extras: Extras = None,
) -> None:
    """Replace each parameter that requires a gradient by its mean, in place.

    `extras` are further tensors to average, by name. Either all ranks pass a
    dict or none does. A tensor that is not floating-point, that is equal on all
    ranks, or whose name some rank lacks, is left alone. Of a `DTensor`, each
    rank averages its shard, so the group's ranks must hold the same one.

    >>> import costep
    >>> def work(rank):
    ...     weight = torch.tensor([2.0 * rank], requires_grad=True)
    ...     average_parameters([weight])
    ...     return weight.item()
    >>> costep.spawn(work, 2, threads=True)
    [1.0, 1.0]
    """
    tensors, extras = Shards(process_group).of(flatten(params), extras)
    _averaging.average_parameters(
        tensors, _groups.native(process_group), extras
    )


class ModelAverager(ABC):
    """The base class of averagers.

    As with PyTorch's, a subclass defines `average_parameters(params)`, and adds
    one to `step` in it. To average buffers or optimizer state it must also take
    `extras`, and can pass them on to `costep.averaging.average_parameters`.
    If it has `warmup_steps`, the gradient hook takes its start from that.

    Attributes:
        process_group: The ranks that average.
        step: The number of steps so far.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        self.process_group = _groups.process_group(process_group)
        self.step = 0

    @abstractmethod
    def average_parameters(self, params: Params) -> None:
        """Count a step, and average if it is due."""

    def is_due(self) -> bool:
        """Whether the next `average_parameters` may use its arguments."""
        return True

    def synchronize(self, params: Params, extras: Extras = None) -> None:
        """Average over all ranks now, frozen parameters that differ included.

        This does not count as a step.
        """
        tensors = flatten(params)
        frozen = {
            f"frozen parameter {index}": tensor
            for index, tensor in enumerate(tensors)
            if not tensor.requires_grad
        }
        average_parameters(tensors, self.process_group, frozen | (extras or {}))

    def state_dict(self) -> dict[str, Any]:
        """What this rank needs to resume: "step", and any more."""
        return {"step": self.step}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a state. An empty one starts afresh."""
        self.step = state_dict["step"] if state_dict else 0

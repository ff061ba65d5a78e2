"""The norm to clip by, where each rank holds only a part of the model."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from costep import _groups
from costep._errors import UsageError

AddUp = Callable[[float, float], float]


def norm_across_ranks(
    group: Any, first_part: int | None, device: torch.device
) -> AddUp | None:
    """What adds up the ranks' squared norms, unless this rank is alone.

    `first_part` numbers a parameter that is known to be this rank's own.
    """
    if group is not None:
        ranks = _groups.process_group(group)
        return partial(_add_up, ranks, first_part is not None, device)
    if dist.is_initialized() and dist.get_world_size() > 1:
        raise UsageError(
            f"max_grad_norm covers parameter {first_part}, which is this "
            "rank's own part of the model: FSDP shards it, or "
            "DistributedDataParallel ignores it. Set optimizer.grad_norm_group "
            "to the process group whose ranks hold the parts, or to a group "
            "of this rank alone to clip by the local norm"
        )
    return None


def _add_up(
    group: dist.ProcessGroup,
    has_parts: bool,
    device: torch.device,
    of_parts: float,
    of_others: float,
) -> float:
    sums = torch.tensor(
        [of_parts, of_others, has_parts], dtype=torch.float64, device=device
    )
    dist.all_reduce(sums, group=group)
    of_parts, of_others, holders = sums.tolist()
    # Beside known parts the others are replicas, which count once.
    return math.sqrt(of_parts + of_others / (group.size() if holders else 1))

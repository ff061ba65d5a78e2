"""Each rank's own replica, beside the one that Accelerate saves.

Many programs call `save_state` on one rank alone, so it cannot wait for an
averaging. Instead each other rank that calls it writes a file of its own.

A folder may still hold such files from an earlier save. So each save has a
*mark*: a random name of the job, the number of ranks, and the averagers' steps.
The main rank writes the mark alone, and the others write it with their
replicas. A rank loads its file only if the two marks are equal.
"""

import secrets
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_MARK = "costep_replicas.bin"


class ReplicaFiles:
    """Every rank of `group` constructs it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        job = [secrets.token_hex()]
        dist.broadcast_object_list(job, 0, group, torch.device("cpu"))
        self._job, self._ranks = job[0], group.size()
        self._name = f"costep_replica_{group.rank()}.bin"

    def save(self, accelerator: Any, folder: Path) -> None:
        mark = [self._job, self._ranks, _steps(accelerator)]
        accelerator.save(mark, folder / _MARK)
        if not accelerator.is_main_process:
            states = [each.state_dict() for each in _parts(accelerator)]
            torch.save((mark, states), folder / self._name)

    def load(
        self, accelerator: Any, folder: Path, read: Callable[[Path], Any]
    ) -> None:
        """Call this once Accelerate has loaded the main rank's replica."""
        if accelerator.is_main_process or not (folder / _MARK).exists():
            return
        mark, own = read(folder / _MARK), folder / self._name
        if own.exists() and mark[1:] == [self._ranks, _steps(accelerator)]:
            own_mark, states = read(own)
            if own_mark == mark:
                for each, state in zip(
                    _parts(accelerator), states, strict=True
                ):
                    each.load_state_dict(state)
                return
        warnings.warn(
            f"{folder} has no replica of this rank's, so it goes on from the "
            "main rank's",
            stacklevel=3,
        )


def _parts(accelerator: Any) -> list[Any]:
    models = [accelerator.unwrap_model(each) for each in accelerator._models]
    # A rank that alone has overflowed has its own scale, and skipped steps.
    scalers = [accelerator.scaler] if accelerator.scaler else []
    return [
        *models,
        *accelerator._optimizers,
        *accelerator._schedulers,
        *scalers,
    ]


def _steps(accelerator: Any) -> list[int]:
    inner = (each.optimizer for each in accelerator._optimizers)
    return [each.averager.step for each in inner if hasattr(each, "averager")]

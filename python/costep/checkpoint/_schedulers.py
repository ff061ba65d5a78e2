"""Saves a scheduler with its class, and refuses the state of another."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from costep import _checkpoint
from costep._errors import CheckpointError
from costep.checkpoint._filling import retyped

_CLASS = "class"  # which no attribute can be called
_CPP_KEYS = {"last_epoch", "base_lrs"}  # all that C++ saves


def scheduler_part(scheduler: LRScheduler, path: str) -> _checkpoint.Part:
    def get() -> dict[str, Any]:
        return scheduler.state_dict() | {_CLASS: _class_of(scheduler)}

    def put(saved: Any) -> None:
        present = scheduler.state_dict()
        _check(_class_of(scheduler), present, saved)
        saved.pop(_CLASS, None)
        if saved.keys() == _CPP_KEYS:
            groups = scheduler.optimizer.param_groups
            saved["_step_count"] = saved["last_epoch"] + 1
            saved["_last_lr"] = [group["lr"] for group in groups]
        scheduler.load_state_dict(present | retyped(present, saved))

    return _checkpoint.value_part(path, get, put, False, None)


def _class_of(scheduler: LRScheduler) -> str:
    """Such as "StepLR", or "SequentialLR(LinearLR, StepLR)"."""
    inner = ", ".join(map(_class_of, getattr(scheduler, "_schedulers", ())))
    return type(scheduler).__name__ + (f"({inner})" if inner else "")


def _check(name: str, present: dict[str, Any], saved: Any) -> None:
    if not isinstance(saved, dict):
        other = f"a {type(saved).__name__}"
    elif _CLASS in saved:
        if saved[_CLASS] == name:
            return
        other = saved[_CLASS]
    elif _public_keys(saved) == _public_keys(present) or (
        saved.keys() == _CPP_KEYS and present.keys() >= _CPP_KEYS
    ):
        return
    else:
        other = f"a dict of {_public_keys(saved)}"
    raise CheckpointError(f"it is {name} here, but {other} in the checkpoint")


def _public_keys(state: dict[Any, Any]) -> list[str]:
    """The others come and go with PyTorch's versions."""
    keys = set(map(str, state)) - {_CLASS}
    return sorted(key for key in keys if not key.startswith("_"))

"""Python's types in a checkpoint, which itself has only those of JSON."""

import sys
from collections import deque
from typing import Any

import torch

from costep._errors import UsageError
from costep._per_rank import PerRank
from costep.rpc._python_optimizer import GROUP_CHANGES


def simplified(value: Any, path: str) -> tuple[Any, str, str]:
    """Plain data, a tag and a policy, for a type that the binding lacks."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, PerRank):
        return value.value, "", value.on_resize
    if isinstance(value, deque):
        return list(value), "", ""
    if numpy and isinstance(value, numpy.generic):
        return value.item(), "", ""
    if numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufc":
        native = value.astype(value.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(native), "ndarray", ""
    raise UsageError(
        f"'{path}' is a {type(value).__qualname__}, which a checkpoint cannot "
        "hold; use numbers, strings, tensors, lists and dicts, or an entry "
        "with state_dict() and load_state_dict()"
    )


def rebuilt(tag: str, plain: Any) -> Any:
    """The object that `plain` stands for."""
    if tag == "optimizer":
        return _state_dict_of(plain)
    if tag == "ndarray":
        return plain.numpy()
    kinds = {"tuple": tuple, "set": set, "dict": dict, "int": int}
    return kinds[tag](plain) if tag in kinds else plain


def _state_dict_of(saved: dict[str, Any]) -> dict[str, Any]:
    """An optimizer in the format of torch.optim."""
    states, groups, count = saved.pop("state"), [], 0
    for group in saved.pop("groups"):
        first, count = count, count + len(group["params"])
        groups.append(group["options"] | {"params": list(range(first, count))})
        for state in states[first:count]:
            if isinstance(state, dict):
                groups[-1] |= state.pop(GROUP_CHANGES, {})
    extra = saved.pop("extra") or {}
    state = {index: each for index, each in enumerate(states) if each}
    state |= extra.pop("state", {})
    return {"state": state, "param_groups": groups, **extra, **saved}

"""Finds the part that saves and loads each kind of Python object."""

import random
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from costep import _checkpoint, rpc
from costep._checkpoint import Part
from costep._errors import UsageError
from costep._per_rank import PerRank
from costep.checkpoint._filling import Claims, refiller, retyped
from costep.checkpoint._optimizers import adapter_of
from costep.checkpoint._schedulers import scheduler_part
from costep.optim._in_backward import InBackwardHandle
from costep.optim._optimizer import unwrapped

# How objects hand out their state: PyTorch's, then generators of PyTorch and
# NumPy, then those of `random`.
_ACCESSORS = (
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),
    ("getstate", "setstate"),
)


def state_parts(state: Mapping[str, Any]) -> list[tuple[str, Part]]:
    if not isinstance(state, Mapping):
        raise UsageError(
            f"the state must be a dict of entries, not {type(state).__name__}"
        )
    return parts_of(state, "", Claims())


def parts_of(
    entries: Mapping[str, Any], path: str, claims: Claims
) -> list[tuple[str, Part]]:
    for name in entries:
        if not isinstance(name, str):
            raise UsageError(f"an entry's name must be a string, not {name!r}")
    return [
        (name, _part_of(entries, name, f"{path}.{name}".strip("."), claims))
        for name in entries
    ]


def _part_of(holder: Any, key: str | int, path: str, claims: Claims) -> Part:
    item = unwrapped(holder[key])
    if isinstance(item, PerRank):
        inner = _part_of(vars(item), "value", path, claims)
        return _checkpoint.per_rank_part(inner, item.on_resize)
    if not _holds_objects(item):
        return _plain_part(holder, key, path, claims)
    if hasattr(item, "_checkpoint_entries"):
        # A value that a load replaced in this temporary dict would be lost.
        entries = MappingProxyType(item._checkpoint_entries())
        return _checkpoint.dict_part(parts_of(entries, path, claims), True)
    if isinstance(item, InBackwardHandle):
        item = item.optimizer
    if isinstance(item, torch.optim.Optimizer):
        return _checkpoint.optimizer_part(adapter_of(item))
    if isinstance(item, rpc.RemoteModule):
        return _remote_part(item.module_rref, item._cpp_name, path)
    if isinstance(item, rpc.RRef):
        return _remote_part(item, None, path)
    if isinstance(item, nn.Module):
        return _model_part(item, path, claims)
    if isinstance(item, LRScheduler):
        return scheduler_part(item, path)
    if accessors := _accessors_of(item):
        get, put = accessors
        part = _checkpoint.value_part(
            path,
            claims.reserving(get),
            lambda saved: put(retyped(get(), saved)),
            hasattr(item, "load_state_dict"),
            getattr(item, "_checkpoint_layouts", None),
        )
        return _checkpoint.random_part(part) if _is_generator(item) else part
    if isinstance(item, dict):
        return _checkpoint.dict_part(parts_of(item, path, claims), False)
    for i, each in enumerate(item if isinstance(item, tuple) else ()):
        if not _changes_in_place(each):
            raise UsageError(
                f"'{path}.{i}' is a {type(each).__qualname__} in a tuple of "
                "entries, where a load could not replace it; use a list"
            )
    return _checkpoint.list_part(
        [_part_of(item, i, f"{path}.{i}", claims) for i in range(len(item))]
    )


def _accessors_of(item: Any) -> tuple[Any, Any] | None:
    for get, put in () if isinstance(item, type) else _ACCESSORS:
        if hasattr(item, get) and hasattr(item, put):
            return getattr(item, get), getattr(item, put)
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(item, numpy.Generator):
        bits = item.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None


def _is_generator(item: Any) -> bool:
    """The modules `random` and `numpy.random` stand for their global ones."""
    if item is random or isinstance(item, torch.Generator | random.Random):
        return True
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and (
        item is numpy or isinstance(item, numpy.Generator | numpy.RandomState)
    )


def _holds_objects(item: Any, depth: int = 0) -> bool:
    """Whether `item` is more than plain data. A cycle is refused later."""
    if (
        isinstance(item, PerRank | InBackwardHandle | rpc.RRef)
        or hasattr(item, "_checkpoint_entries")
        or _accessors_of(item)
    ):
        return True
    if depth > 8 or not isinstance(item, dict | list | tuple):
        return False
    items = item.values() if isinstance(item, dict) else item
    return any(_holds_objects(each, depth + 1) for each in items)


def _changes_in_place(item: Any) -> bool:
    return isinstance(item, torch.Tensor | dict | list) or _holds_objects(item)


def _plain_part(holder: Any, key: str | int, path: str, claims: Claims) -> Part:
    refilled = refiller(claims)

    def put(saved: Any) -> None:
        value = refilled(holder[key], saved)
        if value is not holder[key]:
            holder[key] = value

    return _checkpoint.value_part(path, lambda: holder[key], put, False, None)


def _model_part(model: nn.Module, path: str, claims: Claims) -> Part:
    def get() -> tuple[dict[str, Any], set[str]]:
        state = model.state_dict(keep_vars=True)
        items = {_unwrapped(model, key): item for key, item in state.items()}
        buffers = {
            name
            for name, item in items.items()
            if torch.is_tensor(item) and not isinstance(item, nn.Parameter)
        }
        return items, buffers

    def put(saved: dict[str, Any]) -> None:
        state = model.state_dict()  # which has the modules' versions
        for key, item in state.items():
            new = saved[_unwrapped(model, key)]
            state[key] = new if torch.is_tensor(new) else retyped(item, new)
        model.load_state_dict(state)

    return _checkpoint.model_part(path, claims.reserving(get), put)


def _unwrapped(model: nn.Module, key: str) -> str:
    """A key of `model`, without what data parallelism and compilation add."""
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    kept = []
    module: nn.Module | None = model
    for word in key.split("."):
        if word != "_orig_mod" and not (
            word == "module" and isinstance(module, wrappers)
        ):
            kept.append(word)
        module = None if module is None else module._modules.get(word)
    return ".".join(kept)


def _remote_part(held: rpc.RRef[Any], cpp_name: str | None, path: str) -> Part:
    """`cpp_name` is that under which a C++ owner has added the module."""

    def call(method: str, function: Callable[..., Any], request: str) -> Any:
        if cpp_name:
            name = f"{cpp_name}.{method}"
            return rpc.rpc_sync(held.owner(), name, (held, request))
        return rpc.rpc_sync(held.owner(), function, (held, path, request))

    def prepare(request: str) -> tuple[Any, Any]:
        staged = call("load", _load_on_owner, request)
        finish: Any = "costep::finish_load" if cpp_name else _finish_on_owner
        return (
            lambda: rpc.rpc_sync(held.owner(), finish, (staged, True)),
            lambda: rpc.rpc_sync(held.owner(), finish, (staged, False)),
        )

    return _checkpoint.remote_part(
        lambda request: call("save", _save_on_owner, request), prepare
    )


def _owned_part(held: rpc.RRef[Any], path: str) -> Part:
    value = held.local_value()
    if not _changes_in_place(value):
        raise UsageError(
            f"'{path}' refers to a {type(value).__qualname__}, which a load "
            "could not change in place"
        )
    return _part_of((value,), 0, path, Claims())


def _save_on_owner(held: rpc.RRef[Any], path: str, request: str) -> str:
    return _checkpoint.serve_save(_owned_part(held, path), request)


def _load_on_owner(held: rpc.RRef[Any], path: str, request: str) -> Any:
    return rpc.RRef(_checkpoint.serve_load(_owned_part(held, path), request))


def _finish_on_owner(staged: rpc.RRef[Any], applies: bool) -> None:
    staged.local_value().finish(applies)

"""The private names of PyTorch's that costep uses.

A new PyTorch may move any of them. tests/test_private_names.py looks each one
up, and refuses a use elsewhere in the package.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.optim import optimizer as _optimizers
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

_F = TypeVar("_F", bound=Callable[..., Any])

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
Conv = torch.nn.modules.conv._ConvNd
World = c10d._World
DispatchKey = torch._C.DispatchKey
Future = torch._C.Future
FIRST_BUCKET_BYTES = dist._DEFAULT_FIRST_BUCKET_BYTES
dispatch_keys = torch._C._dispatch_keys
make_subclass = torch.Tensor._make_subclass
foreach_mul_ = torch._foreach_mul_
default_store = c10d._get_default_store
resolve_process_group = c10d._resolve_process_group
isolate_threads = torch._C._distributed_c10d._set_thread_isolation_mode  # type: ignore[attr-defined]

# Globals of c10d, which thread worlds replace.
WORLD = "_world"
DEFAULT_GROUP_GLOBALS = ("_backend", "_default_pg_init_method")

# Functions that costep wraps, each as its module and its name there.
_STATE_DICT = "torch.distributed.checkpoint.state_dict"
MAKE_STATE = (_STATE_DICT, "_init_optim_state")
FLATTEN_STATE = (_STATE_DICT, "_flatten_optim_state_dict")
UNFLATTEN_STATE = (_STATE_DICT, "_unflatten_optim_state_dict")
CLIP_GRADIENTS = ("torch.nn.utils.clip_grad", "_clip_grads_with_norm_")
ATTACH_RECORDER = (c10d.__name__, "_maybe_attach_flight_recorder")
HAS_RECORDER = hasattr(c10d, ATTACH_RECORDER[1])  # only newer versions do


@cache
def wrap(target: tuple[str, str], around: Callable[..., Any]) -> None:
    """From now on, `target(...)` calls `around(target, ...)`."""
    module, name = import_module(target[0]), target[1]
    setattr(module, name, partial(around, getattr(module, name)))


def disable_dynamo(function: _F) -> _F:
    """Unlike torch.compiler.disable, imports the compiler only when called."""
    return cast(_F, torch._disable_dynamo(function))


def built_accelerator() -> str:
    """The type of device that PyTorch was built for, present or not."""
    return torch._C._get_accelerator().type


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def global_step_hooks() -> set[object]:
    before = _optimizers._global_optimizer_pre_hooks.values()
    return {*before, *_optimizers._global_optimizer_post_hooks.values()}


def reinstate_default_group() -> None:
    c10d._update_default_pg(c10d._world.default_pg)


def count_process_groups() -> int:
    return len(c10d._world.pg_map)


def count_nccl_launches() -> int:
    """Changes whenever this rank calls one of PyTorch's groups through NCCL."""
    backends: Iterator[Any] = (
        group._get_backend(device)
        for group in list(c10d._world.pg_map)
        for device in group._device_types
        if device.type != "cpu"
    )
    return sum(
        backend._get_sequence_number_for_group()
        for backend in backends
        if backend.name().startswith("nccl")
    )


def let_operators_ignore(key_name: str) -> None:
    """Makes torch.cond and its like fall through a dispatch key."""
    key = torch._C._dispatch_key_parse(key_name)
    ignored = torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS
    if key not in ignored:
        ignored.append(key)
        for operator in torch._ops._higher_order_ops.values():
            operator.fallthrough(key)

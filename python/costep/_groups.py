"""From the groups that users pass to those that the compiled modules take."""

import atexit
import sys
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from costep import _comm
from costep._errors import UsageError

# By each rank's default group, since threads can be ranks.
_devices: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def process_group(group: Any) -> dist.ProcessGroup:
    """The group meant by None, a group, a 1-D mesh or a (mesh, dim) pair."""
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise UsageError(
                "there is no default process group; call "
                'torch.distributed.init_process_group("costep") first'
            )
    elif isinstance(group, tuple):
        group = group[0].get_group(group[1])
    elif isinstance(group, dist.DeviceMesh):
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise UsageError("this rank is not a member of the group")
        raise TypeError(f"expected a process group, but got {group!r}")
    return group


def note_device(device: torch.device | None) -> None:
    """Tells which GPU is this rank's, which need not be the current one."""
    if (
        device
        and device.type != "cpu"
        and device.index is not None
        and dist.is_initialized()
    ):
        _devices[process_group(None)] = device.index


def _own_gpu() -> int | None:
    has_any = _devices and dist.is_initialized()
    return _devices.get(dist.group.WORLD) if has_any else None


def native(group: Any) -> _comm.Group:
    group = process_group(group)
    index = _own_gpu()
    if index is None:
        return _comm.Group(group)
    # With NCCL alone, CPU tensors pass through the GPU that is current now.
    with torch.accelerator.device_index(index):
        return _comm.Group(group)


def new_nccl(
    store: dist.Store, rank: int, size: int, timeout: timedelta
) -> Any:
    """The communicator of a subgroup that the compiled code makes."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    options.is_high_priority_stream = True
    backend = dist.ProcessGroupNCCL(store, rank, size, options)
    # Ranks must end their communicators in one order, which they would not if
    # each went when the garbage collector found its last user.
    atexit.register(end_nccl, backend, store)
    return backend


def end_nccl(backend: Any, store: dist.Store) -> None:
    # After an uncaught error, the peers may never make the calls that are due.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        backend.abort()
        return
    torch.accelerator.synchronize(_own_gpu())
    _comm.end_communicator(backend, store)


def is_ours(group: dist.ProcessGroup) -> bool:
    return "cpu:costep" in dist.get_backend_config(group)

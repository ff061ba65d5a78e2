"""From the groups that users pass to those that the compiled modules take."""

import atexit
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from costep import _comm
from costep._errors import UsageError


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


def native(group: Any) -> _comm.Group:
    return _comm.Group(process_group(group))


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
    atexit.register(_end_nccl, backend)
    return backend


def _end_nccl(backend: Any) -> None:
    # After an uncaught error, a shutdown would wait for peers that go on.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        backend.abort()
    else:
        backend.shutdown()


def is_ours(group: dist.ProcessGroup) -> bool:
    return "cpu:costep" in dist.get_backend_config(group)

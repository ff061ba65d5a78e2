"""The torch.distributed back end "costep"."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from costep import _comm, _torch_private
from costep._groups import is_ours, native, process_group
from costep._thread_globals import current_rank

_joined: ContextVar[_comm.Group | None] = ContextVar("joined", default=None)
_is_elastic = False


def init_again(
    backend: str,
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta | None,
) -> None:
    """`init_process_group`, without one more prefix on each traceback."""
    hook = sys.excepthook
    try:
        dist.init_process_group(backend, None, timeout, size, rank, store)
    finally:
        sys.excepthook = hook


def init_over(group: _comm.Group, backend: str, timeout: timedelta) -> None:
    """Makes ranks that have joined already the default process group."""
    global _is_elastic
    _is_elastic = True
    token = _joined.set(group)
    try:
        init_again(backend, group.store(), group.rank(), group.size(), timeout)
    finally:
        _joined.reset(token)


def _create(request: Any, _options: object) -> Any:
    if joined := _joined.get():
        return _comm.backend_over(joined)
    world = None
    if dist.is_initialized() and is_ours(process_group(None)):
        world = native(None)
        everyone = range(request.group_size)
        request.global_ranks_in_group = (
            request.global_ranks_in_group or everyone
        )
    thread = current_rank()
    return _comm.create_backend(
        request, world, thread.shared if thread else None
    )


def _attach_recorder(
    attach: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """PyTorch's log of calls takes a process for one unchanging rank."""
    if not _is_elastic and current_rank() is None:
        attach(*args, **kwargs)


def register() -> None:
    """Makes the back end known. PyTorch's entry point calls this too."""
    if _torch_private.HAS_RECORDER:
        _torch_private.wrap(_torch_private.ATTACH_RECORDER, _attach_recorder)
    devices = sorted({"cpu", _torch_private.built_accelerator()})
    dist.Backend.register_backend(
        "costep", _create, extended_api=True, devices=devices
    )

"""Joining and leaving a job."""

import atexit
import os
import threading
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from costep import _rpc
from costep._errors import CommError, UsageError
from costep._torch_private import default_store
from costep.rpc._options import BackendType, RpcBackendOptions
from costep.rpc._worker import State, current

_ONE_A_PROCESS = (
    "RPC is already initialized. A Python process is one worker, so workers "
    "cannot be thread ranks"
)
_C10D_OVERRUN = 2  # seconds in which its own error, which says more, may come


def _given(value: int | None, variable: str) -> int | None:
    if value is not None and value != -1:
        return value
    return _rpc.number_in(variable)


def _meet_at(
    url: str, rank: int | None, size: int | None, timeout: float
) -> _rpc.Rendezvous:
    """On a thread, since c10d waits without limit for a frozen server."""
    seconds = timeout or 1e6
    meeting = dist.rendezvous(
        url,
        -1 if rank is None else rank,
        -1 if size is None else size,
        timeout=timedelta(seconds=seconds),
    )
    outcome: Future[Any] = Future()

    def meet() -> None:
        try:
            outcome.set_result(next(meeting))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=meet, daemon=True).start()
    if not wait([outcome], seconds + _C10D_OVERRUN).done:
        raise CommError(f"{url} has not answered after {seconds:g} s")
    return _rpc.Rendezvous(*outcome.result())


def _rendezvous(
    options: RpcBackendOptions, rank: int | None, size: int | None
) -> _rpc.Rendezvous:
    if options.init_method != "env://":
        return _meet_at(options.init_method, rank, size, options.init_timeout)
    if (
        dist.is_initialized()
        and size in (None, dist.get_world_size())
        and not {"MASTER_ADDR", "COSTEP_STORE"} & os.environ.keys()
    ):
        # The environment names no store, but the process group has one.
        return _rpc.Rendezvous(
            default_store(),
            dist.get_rank() if rank is None else rank,
            dist.get_world_size(),
        )
    return _rpc.Rendezvous.from_env(options._native(), rank, size)


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Makes this process a worker, and returns once all are connected.

    `rank` and `world_size` default to what the launcher gave: costep-run,
    torchrun, Slurm or mpirun. Without a launcher this is the only worker.

    >>> import torch
    >>> from costep import rpc
    >>> rpc.init_rpc("alone")
    >>> rpc.rpc_sync("alone", torch.add, args=(torch.ones(2), 3))
    tensor([4., 4.])
    >>> rpc.shutdown()
    """
    _rpc.require_available()
    options = rpc_backend_options or RpcBackendOptions()
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError("backend must be a costep.rpc.BackendType")
    if not isinstance(options, RpcBackendOptions):
        raise TypeError(
            "rpc_backend_options must be a costep.rpc.RpcBackendOptions"
        )
    if not isinstance(name, str) or not name:
        raise UsageError(f"a worker needs a name, but got {name!r}")
    if not State.starting.acquire(blocking=False):
        raise UsageError(_ONE_A_PROCESS)
    try:
        _join(name, options, rank, world_size)
    finally:
        State.starting.release()


def _join(
    name: str, options: RpcBackendOptions, rank: int, world_size: int | None
) -> None:
    if State.worker is not None:
        raise UsageError(
            f"{_ONE_A_PROCESS}; to start anew, call shutdown first"
        )
    native = options._native()
    State.rendezvous = _rendezvous(
        options, _given(rank, "RANK"), _given(world_size, "WORLD_SIZE")
    )
    worker = _rpc.Worker(name, State.rendezvous, native)
    State.worker, State.rpc_timeout = worker, options.rpc_timeout
    worker.start()


def shutdown(graceful: bool = True, timeout: float | None = 0) -> None:
    """Ends this worker. `init_rpc` may then be called again.

    If `graceful`, it serves until every living worker has called this and no
    call is in flight anywhere, and then raises `CommError` if some worker died.
    Otherwise it leaves at once, which the others take for a death. A `timeout`
    of 0 means none.
    """
    worker = current()
    try:
        worker.shutdown(graceful, timeout)
    except UsageError:
        raise
    except BaseException:
        State.worker = None
        raise
    State.worker = None


@atexit.register
def _leave() -> None:
    if State.worker is not None:
        State.worker.expect_exit()
        shutdown(graceful=False)


def _forget() -> None:
    """A forked child has none of the worker's threads."""
    State.starting = threading.Lock()
    if State.worker is not None:
        _inherited.append(State.worker)
        State.worker = None


_inherited: list[_rpc.Worker] = []
os.register_at_fork(after_in_child=_forget)

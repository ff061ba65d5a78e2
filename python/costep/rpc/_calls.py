"""The three ways to call a function on a worker."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from costep._errors import UsageError
from costep.rpc._future import Future
from costep.rpc._rref import RRef, wrap_reference
from costep.rpc._worker import UNSET_TIMEOUT, WorkerInfo, address, current

_Worker = str | int | WorkerInfo
_Function = Callable[..., Any] | str


def _request(
    func: _Function,
    args: Iterable[Any] | None,
    kwargs: Mapping[str, Any] | None,
) -> tuple[str | None, tuple[Any, ...]]:
    if args is None:
        args = ()
    elif isinstance(args, torch.Tensor) or not hasattr(args, "__iter__"):
        raise TypeError("args must be a tuple, such as (value,)")
    args = tuple(args)
    if callable(func):
        return None, (func, args, dict(kwargs) if kwargs else {}, None)
    if not isinstance(func, str):
        raise TypeError(
            "func must be callable or the name of a C++ function, but is "
            f"{func!r}"
        )
    if kwargs:
        raise UsageError(f"the C++ function {func!r} takes no keywords")
    return func, args


def rpc_sync(
    to: _Worker,
    func: _Function,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = UNSET_TIMEOUT,
) -> Any:
    """Calls `func` on worker `to`, which may be this one, for its result.

    `func` is any picklable callable, or the name of a C++ function that the
    worker has registered. It runs in the caller's grad mode, and what it raises
    is raised here. `timeout` is in seconds; 0 means no limit, and None the
    worker's `rpc_timeout`. A timeout or a dead worker raises `CommError`, which
    is a `RuntimeError`.
    """
    request = _request(func, args, kwargs)
    return current().call(address(to), timeout, *request).take()


def rpc_async(
    to: _Worker,
    func: _Function,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = UNSET_TIMEOUT,
) -> torch.futures.Future[Any]:
    """Starts a call as `rpc_sync` does, and returns the result's future.

    The arguments are copied before it returns. It blocks only while the
    worker's queue is full.
    """
    request = _request(func, args, kwargs)
    return Future(current().call(address(to), timeout, *request))


def remote(
    to: _Worker,
    func: _Function,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = UNSET_TIMEOUT,
) -> RRef[Any]:
    """Starts a call whose result stays on worker `to`, and refers to it.

    An error, or the timeout, is raised when the reference is read.
    """
    request = _request(func, args, kwargs)
    return wrap_reference(current().remote(address(to), timeout, *request))

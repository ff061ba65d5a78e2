"""Decorators for the functions that RPC calls."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def async_execution(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """Marks a function that returns a `torch.futures.Future`.

    The call is answered with the future's result once there is one, and holds
    no thread meanwhile.
    """

    @functools.wraps(fn)
    def marked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return fn(*args, **kwargs)

    marked.__dict__["_wrapped_async_rpc_function"] = fn
    return marked

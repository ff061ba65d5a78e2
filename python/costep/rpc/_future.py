"""A call's outcome as one of PyTorch's futures."""

import functools
import threading
from typing import Any, NoReturn

import torch

from costep import _rpc


def _raise_copy(outcome: _rpc.Outcome, error: Exception) -> NoReturn:
    """A raised exception holds frames, which may hold the future.

    The collector cannot see through a future, so it must not hold that one.
    """
    outcome.set_unread(False)
    copy = type(error).__new__(type(error))
    copy.args = error.args
    vars(copy).update(vars(error))
    try:
        raise copy
    finally:
        del copy


class Future(torch.futures.Future[Any]):
    """Completes with an outcome.

    A thread of the pool completes the base class and runs the callbacks. A wait
    needs only the outcome, so it yields to Ctrl-C, and callbacks that wait
    cannot keep it from its result.
    """

    def __init__(self, outcome: _rpc.Outcome) -> None:
        super().__init__()
        self._outcome = outcome
        self._lock = threading.RLock()
        self._taken: tuple[bool, Any] | None = None
        outcome.on_done(self._complete)

    def _take(self) -> tuple[bool, Any]:
        """Whether the call failed, and its error or result."""
        with self._lock:
            if self._taken is None:
                try:
                    self._taken = False, self._outcome.take()
                except Exception as error:
                    self._outcome.set_unread(True)  # until it is raised
                    error.__context__ = error.__cause__ = None
                    self._taken = True, error.with_traceback(None)
            return self._taken

    def _complete(self) -> None:
        failed, result = self._take()
        if failed:
            self._set_unwrap_func(functools.partial(_raise_copy, self._outcome))
        self.set_result(result)

    def done(self) -> bool:
        return self._taken is not None

    def value(self) -> Any:
        return self.wait() if self.done() else super().value()

    def wait(self) -> Any:
        if self._taken is None:
            self._outcome.wait()
        failed, result = self._take()
        if failed:
            _raise_copy(self._outcome, result)
        return result

"""Remote references."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar, cast

import torch

from costep import _rpc
from costep._errors import UsageError
from costep.rpc._future import Future
from costep.rpc._worker import UNSET_TIMEOUT, WorkerInfo, current

_T = TypeVar("_T")


class RRef(Generic[_T]):
    """A reference to a value that lives on one worker, its owner.

    It can be passed to any worker, in arguments and results, and the value
    lives until the last holder lets go or dies. `RRef(value)` makes this worker
    the owner; `type_hint` is accepted for PyTorch's sake and unused.
    """

    _methods: frozenset[str] = frozenset()  # that the value is known to have

    def __init__(self, value: _T, type_hint: object = None) -> None:
        self._reference = current().own(value)

    def owner(self) -> WorkerInfo:
        """The worker that holds the value."""
        return WorkerInfo(*self._reference.owner())

    def owner_name(self) -> str:
        """The name of the worker that holds the value."""
        return self._reference.owner()[0]

    def is_owner(self) -> bool:
        """Whether this worker holds the value."""
        return self._reference.is_owner()

    def confirmed_by_owner(self) -> bool:
        """Whether the owner has said that it knows of this reference."""
        return self._reference.confirmed()

    def local_value(self) -> _T:
        """The value itself, once it is made. Only the owner may ask."""
        return cast(_T, self._reference.local_value(UNSET_TIMEOUT))

    def to_here(self, timeout: float | None = UNSET_TIMEOUT) -> _T:
        """A copy of the value, once it is made; on the owner, the value."""
        if self._reference.is_owner():
            return cast(_T, self._reference.local_value(timeout))
        return cast(_T, self._reference.fetch(timeout).take())

    def rpc_sync(self, timeout: float | None = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods call the value's, and return their results."""
        return _Proxy(lambda *call: self._call(timeout, call).take())

    def rpc_async(self, timeout: float | None = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods call the value's, and return futures."""
        return _Proxy(lambda *call: Future(self._call(timeout, call)))

    def remote(self, timeout: float | None = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods call the value's, and return references.

        The first call of each method waits for the value, to check its name.
        """
        owner = self._reference.owner()[1]

        def start(args: Any, kwargs: Any, name: str) -> RRef[Any]:
            if name not in self._methods:
                check: tuple[Any, ...] = _look_up, (self, name), {}, None
                current().call(owner, timeout, None, check).take()
                self._methods |= {name}
            call = self, args, kwargs, name
            return wrap_reference(current().remote(owner, timeout, None, call))

        return _Proxy(start)

    def backward(
        self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False
    ) -> None:
        """Runs a backward pass from the value, a scalar tensor, on its owner.

        Without a context the pass is a local one, which only the owner may run.
        """
        if dist_autograd_ctx_id != -1:
            _rpc.backward_on_owner(
                dist_autograd_ctx_id, self._reference, retain_graph
            )
        elif self.is_owner():
            root = self._reference.local_value(UNSET_TIMEOUT)
            torch.autograd.backward(root, retain_graph=retain_graph)
        else:
            raise UsageError(
                "backward on another worker's value needs dist_autograd_ctx_id"
            )

    def _call(
        self, timeout: float | None, call: tuple[Any, ...]
    ) -> _rpc.Outcome:
        owner = self._reference.owner()[1]
        return current().call(owner, timeout, None, (self, *call))

    def __reduce__(self) -> NoReturn:
        raise UsageError("an RRef can be pickled only as part of an RPC")

    def __repr__(self) -> str:
        return f"RRef(owner={self.owner_name()!r}, id={self._reference.id:#x})"


def _look_up(rref: RRef[Any], name: str) -> None:
    getattr(rref.local_value(), name)


class _Proxy:
    """Turns `proxy.name(...)` into `start(args, kwargs, name)`."""

    def __init__(self, start: Callable[..., Any]) -> None:
        self.__start = start

    def __getattr__(self, name: str) -> Callable[..., Any]:
        start = self.__start
        return lambda *args, **kwargs: start(args, kwargs, name)


def wrap_reference(reference: _rpc.Reference) -> RRef[Any]:
    rref: RRef[Any] = RRef.__new__(RRef)
    rref._reference = reference
    return rref

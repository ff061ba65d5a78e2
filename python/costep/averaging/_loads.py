"""Tells an averager when `load_state_dict` has replaced its weights.

A tensor cannot tell a load from any other write, such as a clamp, and a
parameter does not know its module. So once a watch exists,
`nn.Module.load_state_dict` is wrapped. Other models load as they did before.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from costep._dtensor import local


class LoadWatch:
    """Follows the loads into some parameters between one step and the next."""

    def __init__(self) -> None:
        self.params: dict[int, torch.Tensor] = {}  # by id
        self._before: dict[int, torch.Tensor] = {}  # their first load, likewise
        self._counts: Counter[int] = Counter()  # of loads, likewise
        self._changed = False  # a load has left other weights than before
        self._resumed = False
        _watches.add(self)

    def follow(self, params: Iterable[torch.Tensor]) -> None:
        self.params = {id(param): param for param in params}

    def resumed(self) -> None:
        """The averager has loaded a state, which goes with the new weights."""
        self._resumed = True

    def were_replaced(self) -> bool:
        """Whether weights were loaded since `clear`, and not put back.

        One rank may swap weights in and out alone. A single load counts even if
        it changes nothing here, since it does on ranks with other weights.
        """
        if not self._counts or self._resumed:
            return False
        if self._changed or max(self._counts.values()) > 1:
            return self._differ()
        return True

    def clear(self) -> None:
        self._before.clear()
        self._counts.clear()
        self._changed = self._resumed = False

    def _differ(self) -> bool:
        return any(
            not torch.equal(local(self.params[key]).detach().cpu(), before)
            for key, before in self._before.items()
        )

    @contextmanager
    def loading(self, module: nn.Module) -> Iterator[None]:
        own = {
            id(param): param
            for param in module.parameters()
            if param.requires_grad and id(param) in self.params
        }
        versions = {key: param._version for key, param in own.items()}
        for key in own.keys() - self._before.keys():
            self._before[key] = local(own[key]).detach().to("cpu", copy=True)
        try:
            yield
        finally:
            written = [k for k, p in own.items() if p._version != versions[k]]
            self._counts.update(written)
            for key in own.keys() - self._counts.keys():
                del self._before[key]
            if written:
                self._changed = self._changed or self._differ()


class _Watches:
    """The live watches of all thread ranks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._live: weakref.WeakSet[LoadWatch] = weakref.WeakSet()
        self._wrapped = False

    def add(self, watch: LoadWatch) -> None:
        with self._lock:
            self._live.add(watch)
            if not self._wrapped:
                self._wrap()
                self._wrapped = True

    def _wrap(self) -> None:
        load = nn.Module.load_state_dict

        @wraps(load)
        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with self._lock:
                live = list(self._live)
            with ExitStack() as stack:
                for watch in live:
                    stack.enter_context(watch.loading(module))
                return load(module, *args, **kwargs)

        nn.Module.load_state_dict = watched  # type: ignore[method-assign,assignment]


_watches = _Watches()

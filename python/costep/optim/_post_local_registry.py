"""How a gradient hook finds its PostLocalSGDOptimizer."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from costep.optim._optimizer import params_of


class _Registry:
    """The live optimizers, numbered from 1 in the order they were made."""

    def __init__(self) -> None:
        self.count = 0  # of all that were ever added
        self._lock = threading.Lock()
        self._by_number: weakref.WeakValueDictionary[int, Any]
        self._by_number = weakref.WeakValueDictionary()

    def add(self, optimizer: torch.optim.Optimizer) -> None:
        with self._lock:
            self._by_number[self.count + 1] = optimizer
            self.count += 1

    def averagers_of(
        self, params: Iterable[torch.Tensor]
    ) -> tuple[dict[int, Any], set[int]]:
        """The averager of each parameter's newest optimizer, by its number.

        The set has the ids of the parameters that no optimizer has.
        """
        with self._lock:
            candidates = list(self._by_number.items())
        wanted = set(map(id, params))
        averagers = {}
        for number, optimizer in reversed(candidates):
            if own := wanted.intersection(map(id, params_of(optimizer))):
                averagers[number] = optimizer.averager
                wanted -= own
        return averagers, wanted


registry = _Registry()

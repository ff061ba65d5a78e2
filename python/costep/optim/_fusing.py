"""Connects a Python optimizer to a reducer."""

import weakref

from costep import _parallel
from costep.optim._optimizer import Optimizer


def fuse(
    reducer: _parallel.Reducer,
    optimizer: Optimizer,
    timing: _parallel.Timing,
    shard_gradients: bool = False,
) -> None:
    """The optimizer owns the fusion, so the callbacks must not own it."""
    reference = weakref.ref(optimizer)

    def before_update() -> None:
        if source := reference():
            source._mirror.core(source)

    def after_update() -> None:
        if source := reference():
            source._mirror.publish(source)
            source._opt_called = True  # what schedulers ask about

    core = optimizer._mirror.core(optimizer)
    reducer.fuse(core, timing, shard_gradients, before_update, after_update)
    # The garbage collector must not end the fusing on one rank only.
    reducer.fused.append(optimizer)
    optimizer._mirror.publish(optimizer)


def unfuse(reducer: _parallel.Reducer, optimizer: Optimizer) -> None:
    reducer.unfuse(optimizer._mirror.core(optimizer))
    reducer.fused = [each for each in reducer.fused if each is not optimizer]
    optimizer._mirror.publish(optimizer)

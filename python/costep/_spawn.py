"""Runs a function as the ranks of a job on this host."""

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from costep._errors import UsageError, add_note
from costep._spawn_processes import spawn_processes
from costep._spawn_threads import spawn_threads

T = TypeVar("T")


def spawn(
    fn: Callable[[int], T],
    world_size: int,
    threads: bool = False,
    *,
    timeout: timedelta = timedelta(minutes=10),
) -> list[T]:
    """Calls `fn(rank)` on each rank, and returns the results in rank order.

    The default process group is ready, on the back end "costep", and `timeout`
    is its longest wait. When a rank fails the others are stopped, and its error
    is raised here. Give `fn` more arguments with `functools.partial`.

    Ranks are new processes, so `fn` must be in a file, and it and its results
    must pickle. With `threads` they are threads, each with its own process
    groups and generator: they start at once and take any callable, as in a
    notebook, but share the GIL and whatever `fn` does not create itself.

    A script that starts processes calls this under `if __name__ ==
    "__main__":`. Thread ranks share `random`, `numpy.random` and the object
    `torch.default_generator`. A thread that a rank starts has that rank's
    groups, but not its generator.

    >>> import costep, torch, torch.distributed as dist
    >>> def total(rank):
    ...     x = torch.tensor([rank + 1.0])
    ...     dist.all_reduce(x)
    ...     return x.item()
    >>> costep.spawn(total, 3, threads=True)
    [6.0, 6.0, 6.0]
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, but is {fn!r}")
    if not isinstance(world_size, int) or world_size < 1:
        raise UsageError(f"world_size must be 1 or more, but is {world_size!r}")
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a timedelta, but is {timeout!r}")
    start = spawn_threads if threads else spawn_processes
    try:
        return start(fn, world_size, timeout)
    except ValueError as error:
        if "default process group twice" in str(error):
            add_note(error, "costep.spawn has made it; remove that call.")
        raise

"""What a group has sent, and where its ranks' time has gone."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch.distributed as dist

from costep import _comm, _groups
from costep._errors import UsageError


class Counters(NamedTuple):
    """What one rank has done in a group and its subgroups."""

    calls: int
    bytes: int
    """Of the tensors passed as inputs, or in place."""
    waited: float
    """Seconds spent waiting for peers and the network, on any thread."""


class RankTimings(NamedTuple):
    """Where one rank's time has gone, in seconds."""

    compute: float
    """Outside costep's calls, so also loading data."""
    waiting: float
    """Held up by a rank that came later, or by a message."""
    wire: float
    """Held up although all ranks had come."""
    bytes: int


@dataclass(frozen=True)
class Timings:
    """The result of `timings`. It prints as a table."""

    ranks: list[RankTimings]
    slowest: int
    """The rank that has computed for longest."""
    table: str = field(repr=False)
    numbers: dict[str, float] = field(repr=False)
    """For a logger: "slowest_rank", and "rank0/compute" and so on."""

    def __str__(self) -> str:
        return self.table


def _measured(group: dist.ProcessGroup | None) -> _comm.Group:
    group = _groups.process_group(group)
    if not _groups.is_ours(group):
        backend = dist.get_backend(group)
        raise UsageError(f'only the back end "costep" counts, not "{backend}"')
    return _comm.Group(group)


def counters(group: dist.ProcessGroup | None = None) -> Counters:
    """This rank's counters in a group of the back end "costep".

    They include the traffic of wrappers, optimizers and averagers over the
    group. Those of the default group include all other groups.

    >>> import costep, torch
    >>> def work(rank):
    ...     dist.all_reduce(torch.ones(10))
    ...     return costep.counters()[:2]
    >>> costep.spawn(work, 2, threads=True)
    [(1, 40), (1, 40)]
    """
    return Counters(*_measured(group).counters())


def timings(group: dist.ProcessGroup | None = None) -> Timings:
    """Where each rank's time has gone since the last call, or since the start.

    Every rank calls it, and gets the same result. It covers what `counters`
    does. In each collective, the rank that is held up for the shortest time has
    waited for nobody, so that time counts as `wire` and the rest as `waiting`.

    Communication that overlaps with compute holds nobody up. Time in NCCL, and
    in PyTorch's own waits for a future, as in its wrapper, counts as compute.

    >>> import costep, time
    >>> def work(rank):
    ...     time.sleep(0.3 * rank)
    ...     dist.barrier()
    ...     return costep.timings().slowest
    >>> costep.spawn(work, 2, threads=True)
    [1, 1]
    """
    ranks, slowest, table, numbers = _measured(group).timings()
    return Timings(
        [RankTimings(*each) for each in ranks], slowest, table, numbers
    )

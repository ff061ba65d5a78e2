"""This process's worker."""

import dataclasses
import operator
import threading
from typing import NamedTuple

from costep import _rpc
from costep._errors import UsageError

UNSET_TIMEOUT = -1.0


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """A worker's name, and its rank as `id`."""

    name: str
    id: int


class Statistics(NamedTuple):
    """What a worker holds at one moment. All are zero when it is unused."""

    owned_references: int
    """Values that it keeps for references."""
    borrowed_references: int
    """References to other workers' values."""
    contexts: int
    """Autograd contexts."""
    pending_calls: int
    """Its calls that have had no answer."""


class State:
    """What `init_rpc` sets."""

    worker: _rpc.Worker | None = None
    starting = threading.Lock()
    rpc_timeout = 0.0
    # Outlives the worker: this process may serve the store, and a faster peer
    # may already be using it to start again.
    rendezvous: _rpc.Rendezvous | None = None


def current() -> _rpc.Worker:
    worker = State.worker
    if worker is None:
        raise UsageError(
            "RPC has not been initialized; call costep.rpc.init_rpc first"
        )
    return worker


def address(to: str | int | WorkerInfo) -> str | int:
    if isinstance(to, str):
        return to
    if isinstance(to, WorkerInfo):
        return to.id
    try:
        return operator.index(to)
    except TypeError:
        raise UsageError(
            f"a worker is a name, a rank or a WorkerInfo, but got {to!r}"
        ) from None


def get_worker_info(
    worker_name: str | int | WorkerInfo | None = None,
) -> WorkerInfo:
    """The name and rank of a worker; by default, of this one."""
    worker = None if worker_name is None else address(worker_name)
    return WorkerInfo(*current().info(worker))


def get_rpc_timeout() -> float:
    """The time limit, in seconds, of a call that names none."""
    current()
    return State.rpc_timeout


def statistics() -> Statistics:
    """Counts what this worker holds."""
    return Statistics(*current().statistics())

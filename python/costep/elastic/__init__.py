"""Training that goes on when a rank dies or joins."""

import gc
import numbers
import os
import sys
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from costep import _backend, _checkpoint, _comm, _groups, optim
from costep._errors import CommError, UsageError
from costep.checkpoint._entries import state_parts

__all__ = ["Batches", "Share", "run"]

_State = TypeVar("_State", bound=MutableMapping[str, Any])
_Time = timedelta | float


def run(
    build: Callable[[dist.ProcessGroup], _State],
    step: Callable[[_State, int, dist.ProcessGroup], object],
    steps: int,
    min_ranks: int = 1,
    *,
    directory: str | os.PathLike[str] | None = None,
    save_every: _Time = 600,
    snapshot_every: int | None = None,
    copies: int = 2,
    silence: _Time = 3,
    patience: _Time = 600,
    timeout: _Time = 600,
    store: dist.Store | None = None,
    backend: str = "costep",
) -> _State:
    """Train on whichever ranks are alive, and return the last state.

    A job with failures ends with the weights of one without, apart from
    rounding, if each step depends only on the state and its index. Any
    exception but a `CommError` ends the job on every rank. `KeyboardInterrupt`
    and `SystemExit` end this rank alone, and a rank that comes after the job
    has been completed exits.

    It makes the default process group, anew for each set of ranks, and leaves
    the last one. Times are seconds, or a `timedelta`.

    Args:
        build: Returns the entries of a checkpoint for the group: the wrapper,
            the optimizer and whatever else changes. It is called again whenever
            the ranks change, and its result is loaded from the newest snapshot.
        step: Trains the step with that index. It may be called again with an
            earlier one. Before each, PyTorch's default generators are seeded
            from that index and the seed that `build` has left them with.
        steps: The number of steps.
        min_ranks: With fewer, the job waits for more.
        directory: Where checkpoints go. The job starts from the one that is
            there, and goes back to it if too many ranks are lost at once.
            SIGTERM, Ctrl-C and `sys.exit` then end a rank only after the job
            has saved its newest snapshot there.
        save_every: The time between two checkpoints. There are also ones at
            the start and at the end. None is written once trainable weights
            have become infinite or NaN.
        snapshot_every: The steps between two snapshots. By default they take 3%
            of the time.
        copies: How many ranks hold each part of a snapshot, at least.
        silence: A rank that has not answered for this long is left out, until
            it does. A thread answers for it, so a long step is no silence.
        patience: The longest wait for `min_ranks`, or for the store.
        timeout: That of the process groups.
        store: Where the ranks meet. It must outlive any of them, and serves one
            job. By default it is `COSTEP_STORE`, or else the launcher's.
        backend: With a GPU for each rank, "cpu:costep,cuda:nccl".
    """
    if dist.is_initialized() and dist.group.WORLD is not _Program.last_group:
        raise UsageError(
            "elastic.run makes its own process groups, so leave out "
            "init_process_group"
        )
    if backend.split(",")[0] not in ("costep", "cpu:costep"):
        raise UsageError(
            f'the back end must be "costep" for the CPU, but is "{backend}"'
        )
    if not isinstance(store, dist.Store | None):
        raise UsageError(
            "store must be a c10d Store; put HOST:PORT in COSTEP_STORE"
        )
    timeout = _span("timeout", timeout)
    program = _Program(build, step, backend, timeout)
    program.drop()
    _import_what_steps_need()
    if not _checkpoint.run_elastic(
        program,
        _whole("steps", steps),
        _whole("min_ranks", min_ranks),
        None if directory is None else os.fsencode(directory),
        _span("save_every", save_every),
        snapshot_every and _whole("snapshot_every", snapshot_every),
        _whole("copies", copies),
        _span("silence", silence),
        _span("patience", patience),
        timeout,
        store,
    ):
        print(
            "costep: the job is complete without this rank; a new job needs "
            "a new store",
            file=sys.stderr,
        )
        raise SystemExit(0)
    state: _State = program.state
    return state


class Share(NamedTuple):
    """One rank's part of a batch."""

    indices: torch.Tensor
    """Of its samples in the dataset."""
    weight: float
    """The factor for its mean loss. The average of the ranks' gradients is then
    that of the whole batch's mean loss. A rank that has no share gets one
    sample, and a weight of 0."""


class Batches:
    """Cuts a dataset into batches that depend only on the step's index.

    Each pass takes every sample once, and may end with a short batch. With
    `shuffle`, each pass has an order of its own that follows from `seed`.

    >>> Batches(10, 4, shuffle=False).share(2)
    Share(indices=tensor([8, 9]), weight=1.0)
    """

    def __init__(
        self, samples: int, batch_size: int, shuffle: bool = True, seed: int = 0
    ) -> None:
        self._native = _checkpoint.Batches(samples, batch_size, shuffle, seed)

    @property
    def steps_per_pass(self) -> int:
        return self._native.steps_per_pass()

    def share(
        self, index: int, group: dist.ProcessGroup | None = None
    ) -> Share:
        """What this rank trains on in a step. Without a group, all of it."""
        rank, size = (0, 1) if group is None else (group.rank(), group.size())
        return Share(*self._native.share(index, rank, size))


class _Program:
    """What the compiled module calls."""

    last_group: Any = None

    def __init__(
        self, build: Any, step: Any, backend: str, timeout: timedelta
    ) -> None:
        self._build, self._step = build, step
        self._backend, self._timeout = backend, timeout
        self.state: Any = None

    def build(self, group: _comm.Group) -> None:
        _backend.init_over(group, self._backend, self._timeout)
        _Program.last_group = _groups.process_group(None)
        self.state = self._build(self.last_group)
        if not isinstance(self.state, MutableMapping):
            raise UsageError("build must return a dict of checkpoint entries")
        self._names = set(self.state)

    def entries(self) -> list[tuple[str, _checkpoint.Part]]:
        return state_parts(self.state)

    def step(self, index: int) -> None:
        self._step(self.state, index, self.last_group)
        if added := self.state.keys() - self._names:
            raise UsageError(
                f"step has added {added.pop()!r} to the state, which a "
                "recovery would lose; let build return it too"
            )

    def drop(self) -> None:
        had_state = self.state is not None
        self.state = _Program.last_group = None
        while dist.is_initialized():  # each attempt ends at least one group
            with suppress(CommError):
                dist.destroy_process_group()
        if had_state:
            gc.collect()  # wrappers and optimizers are in cycles


def _span(name: str, time: _Time) -> timedelta:
    if isinstance(time, timedelta):
        return time
    if not isinstance(time, numbers.Real) or not time >= 0:
        raise UsageError(f"{name} must be seconds or a timedelta, not {time!r}")
    return timedelta(seconds=min(float(time), 1e9))  # which serves for infinity


def _whole(name: str, count: Any) -> int:
    if not isinstance(count, numbers.Real) or count % 1 != 0:
        raise UsageError(f"{name} must be a whole number, not {count!r}")
    return int(float(count))


def _import_what_steps_need() -> None:
    """That takes seconds, for which the others would wait in `build`."""
    optim.SGD([torch.zeros(1, device="cpu")]).step()

"""Ranks as threads of this process."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from costep import _checkpoint, _comm, _thread_globals
from costep._errors import CommError, UsageError, add_note, as_failure
from costep._thread_globals import ThreadRank

T = TypeVar("T")

GRACE_SECONDS = 5.0
"""How long ranks may run on after a failure before they are reported."""


class _Job(Generic[T]):
    def __init__(
        self, fn: Callable[[int], T], size: int, timeout: timedelta
    ) -> None:
        self.fn = fn
        self.timeout = timeout
        self.store = dist.HashStore()
        self.shared = _comm.ThreadWorld(size)
        self.ranks = [ThreadRank(self.shared) for _ in range(size)]
        self.results: dict[int, T] = {}
        self.errors: list[BaseException] = []
        self.changed = threading.Event()
        share = _comm.share_of_threads(size)
        # Daemons, so that a stuck rank cannot keep the interpreter alive.
        self.threads = [
            threading.Thread(
                target=_comm.run_as_thread_rank,
                args=(share, partial(self.run_rank, rank)),
                name=f"costep rank {rank}",
                daemon=True,
            )
            for rank in range(size)
        ]

    # Held by the rank too, which may outlive a job that has failed.
    @_thread_globals.installed()
    def run_rank(self, rank: int, generator: torch.Generator) -> None:
        _thread_globals.become(self.ranks[rank], generator)
        try:
            dist.init_process_group(
                "costep",
                store=self.store,
                rank=rank,
                world_size=len(self.ranks),
                timeout=self.timeout,
            )
            self.results[rank] = self.fn(rank)
        except BaseException as raised:
            _checkpoint.end_background_saves()  # while the groups still work
            error = as_failure(raised, rank)
            summary = f"rank {rank} raised {type(error).__name__}: {error}"
            add_note(error, f"Raised on rank {rank} of costep.spawn.")
            self.fail(error, summary.splitlines()[0])
        finally:
            if dist.is_initialized():
                with suppress(CommError):
                    dist.destroy_process_group()
            self.changed.set()

    def fail(self, error: BaseException, reason: str) -> None:
        self.errors.append(error)
        self.shared.sound_alarm(reason)
        # The alarm reaches only ranks that wait for long.
        for rank in self.ranks:
            for group in list(rank.world.pg_map):
                with suppress(UsageError):  # destroyed meanwhile
                    _comm.Group(group).abort(reason)
        self.changed.set()

    def wait(self) -> None:
        """Returns once every rank has its result, or one has failed."""
        while len(self.results) < len(self.ranks) and not self.errors:
            self.changed.wait()
            self.changed.clear()

    def join(self) -> None:
        """Waits for the threads; after a failure, only for a while."""
        end = time.monotonic() + GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, self.threads):
            thread.join(max(end - time.monotonic(), 0) if self.errors else None)


def _describe_stuck(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    stack = "".join(traceback.format_stack(frame, limit=3)) if frame else ""
    return f"The thread of {thread.name} is still running, at:\n{stack}"


def spawn_threads(
    fn: Callable[[int], T], size: int, timeout: timedelta
) -> list[T]:
    job = _Job(fn, size, timeout)
    with _thread_globals.installed():
        try:
            for thread in job.threads:
                thread.start()
            job.wait()
            job.join()
        except BaseException as error:
            job.fail(error, f"the caller got {type(error).__name__}")
            job.join()
    if not job.errors:
        return [job.results[rank] for rank in range(size)]
    # A failure of communication is usually the echo of another error.
    first = min(job.errors, key=lambda error: isinstance(error, CommError))
    for thread in filter(threading.Thread.is_alive, job.threads):
        add_note(first, _describe_stuck(thread))
    raise first

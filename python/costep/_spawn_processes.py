"""Ranks as new processes."""

import ctypes
import io
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from costep import _checkpoint, _comm
from costep._errors import CommError, UsageError, add_note, as_failure

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 2.0


class _ImportablePickler(pickle.Pickler):
    """Refuses what a new process could not import."""

    def reducer_override(self, value: Any) -> Any:
        if getattr(value, "__module__", None) == "__main__":
            main = sys.modules["__main__"]
            in_file = os.path.isfile(getattr(main, "__file__", ""))
            if not (in_file or getattr(main, "__spec__", None)):
                raise pickle.PicklingError(
                    f"{value!r} is defined interactively, in no file"
                )
        return NotImplemented


def _pickled(fn: Callable[[int], object]) -> bytes:
    stream = io.BytesIO()
    try:
        _ImportablePickler(stream).dump(fn)
    except Exception as error:
        raise UsageError(
            f"{fn!r} cannot be sent to a new process: {error}. Define it at "
            "the top level of a module, or pass threads=True."
        ) from error
    return stream.getvalue()


def _portable(error: BaseException, rank: int) -> BaseException:
    """`error`, or a stand-in if it does not pickle, with its traceback."""
    text = "".join(traceback.format_exception(error))
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    add_note(copy, f"Raised on rank {rank} of costep.spawn:\n{text}")
    return copy


def _run_rank(
    pickled_fn: bytes,
    environment: dict[str, str],
    store_file: str,
    timeout: timedelta,
    parent: int,
    pipe: Connection,
) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.environ.update(environment)
    rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    # Plain pickles: multiprocessing's would send tensors as handles to memory
    # that goes with this process.
    try:
        fn = pickle.loads(pickled_fn)
        store = dist.FileStore(store_file, -1)
        dist.init_process_group(
            "costep", store=store, rank=rank, world_size=size, timeout=timeout
        )
        result = fn(rank)
        _checkpoint.end_background_saves()
        if dist.is_initialized():
            dist.destroy_process_group()
        pipe.send_bytes(pickle.dumps((result, None)))
    except BaseException as error:
        _checkpoint.end_background_saves()  # before the parent ends the job
        pipe.send_bytes(
            pickle.dumps((None, _portable(as_failure(error, rank), rank)))
        )


def _outcome(
    rank: int, process: BaseProcess, pipe: Connection
) -> tuple[Any, BaseException | None]:
    """The result or the error of a rank that has spoken or ended."""
    try:
        if pipe.poll():
            result, error = pickle.loads(pipe.recv_bytes())
            return result, error
    except (EOFError, OSError):
        pass
    process.join(_GRACE_SECONDS)
    code = process.exitcode or 0
    how = (
        f"on {signal.Signals(-code).name}"
        if code < 0
        else f"with status {code}"
    )
    return None, RuntimeError(f"rank {rank} ended {how}, without a result")


def _collect(ranks: dict[int, tuple[BaseProcess, Connection]]) -> list[Any]:
    """The results. Waits briefly for the cause of a failed communication."""
    results, running = {}, dict(ranks)
    echo: CommError | None = None
    end = float("inf")
    while running and time.monotonic() < end:
        # A rank's own children may hold its pipe open after its death.
        wait([pipe for _, pipe in running.values()], timeout=0.1)
        for rank, (process, pipe) in list(running.items()):
            if pipe.poll() or not process.is_alive():
                results[rank], error = _outcome(rank, *running.pop(rank))
                if isinstance(error, CommError):
                    echo = echo or error
                    end = min(end, time.monotonic() + _GRACE_SECONDS)
                elif error is not None:
                    raise error
    if echo:
        raise echo
    return [results[rank] for rank in ranks]


def _stop(process: BaseProcess) -> None:
    process.kill()
    process.join()


def spawn_processes(
    fn: Callable[[int], T], size: int, timeout: timedelta
) -> list[T]:
    pickled_fn = _pickled(fn)
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:

        def new_file() -> str:
            """It has no name, so it cannot be left behind."""
            file = stack.enter_context(tempfile.TemporaryFile())
            return f"/proc/{os.getpid()}/fd/{file.fileno()}"

        store = new_file()  # c10d's, which has another format than COSTEP_STORE
        threads = str(_comm.share_of_threads(size))
        shared = {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads),
            "COSTEP_STORE": new_file(),
        }
        ranks: dict[int, tuple[BaseProcess, Connection]] = {}
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            stack.enter_context(ours)
            own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = context.Process(
                target=_run_rank,
                args=(pickled_fn, own, store, timeout, os.getpid(), theirs),
            )
            with theirs:
                process.start()
            stack.callback(_stop, process)
            ranks[rank] = process, ours
        results = _collect(ranks)
        for started, _ in ranks.values():
            started.join(timeout.total_seconds() or None)
        return results

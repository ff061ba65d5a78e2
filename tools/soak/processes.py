"""Ranks as forked processes, which need not import PyTorch again."""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")

LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def prepare_to_fork() -> None:
    """Keeps to one thread, and does once what each child would repeat."""
    torch.set_num_threads(1)
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    torch.optim.AdamW([weight]).step()
    gc.freeze()


def end_with_parent() -> None:
    LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Makes whatever outlives a child a child of this process."""
    LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children() -> set[int]:
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            parent = stat.read_text().rpartition(")")[2].split()[1]
            if int(parent) == os.getpid():
                found.add(int(stat.parent.name))
    return found


def reap(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


@contextmanager
def forked(body: Callable[[], object]) -> Iterator[int]:
    """The id of a process that runs `body`, and is killed with the block."""
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        try:
            end_with_parent()
            faulthandler.enable(2)
            faulthandler.register(signal.SIGUSR1, 2)
            body()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)
    try:
        yield pid
    finally:
        reap(pid)


def status(pid: int) -> int | None:
    """None while a child runs; then its exit status, or minus its signal."""
    flags = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
    info = os.waitid(os.P_PID, pid, flags)
    if info is None:
        return None
    return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status


def run_ranks(body: Callable[[int, Path], T], size: int) -> list[T]:
    """The results of `body(rank, folder)`, each in a process of its own."""

    def keep_result(rank: int) -> None:
        result = body(rank, folder)
        (folder / f"result{rank}").write_bytes(pickle.dumps(result))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pids = [
            stack.enter_context(forked(partial(keep_result, rank)))
            for rank in range(size)
        ]
        while (statuses := list(map(status, pids))) != [0] * size:
            if any(code and code != -signal.SIGSTOP for code in statuses):
                raise ChildProcessError(f"the ranks ended with {statuses}")
            time.sleep(0.05)
        files = (folder / f"result{rank}" for rank in range(size))
        return [pickle.loads(file.read_bytes()) for file in files]


class _Heap(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]


class Usage(NamedTuple):
    """What a process holds."""

    heap: int
    """Bytes that malloc has handed out."""
    objects: int
    """Blocks that Python has handed out."""
    resident: int
    """Bytes in memory."""
    descriptors: int
    threads: int
    segments: int
    """Mappings of shared memory."""


def status_field(name: str) -> int:
    """A number of /proc/self/status, where sizes are in KiB."""
    text = Path("/proc/self/status").read_text()
    return int(text.partition(f"\n{name}:")[2].split()[0])


def usage() -> Usage:
    gc.collect()
    mallinfo: Any = LIBC.mallinfo2
    mallinfo.restype = _Heap
    counts = mallinfo().counts
    maps = Path("/proc/self/maps").read_text()
    return Usage(
        heap=counts[4] + counts[7],  # hblkhd and uordblks
        objects=sys.getallocatedblocks(),
        resident=1024 * status_field("VmRSS"),
        descriptors=len(os.listdir("/proc/self/fd")),
        threads=status_field("Threads"),
        segments=maps.count(" rw-s "),
    )

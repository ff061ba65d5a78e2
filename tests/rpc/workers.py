"""Worker processes for tests, forked from a server that has imported torch."""

import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import time
import traceback

import torch

from costep import rpc
from tests.support import free_port

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["pytest", "torch._dynamo", "costep.rpc"])


def eventually(condition, limit=60):
    """Whether `condition` comes true before a generous limit."""
    end = time.monotonic() + limit
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.005)
    return True


def enter(host):
    """Moves this thread, and those it starts, into a test's namespace."""
    with open(f"/run/netns/{host.name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    show = ["ip", "link", "show", "link0"]
    assert eventually(lambda: b"state UP" in subprocess.check_output(show))


def init(rank, size, **options):
    rpc.init_rpc(
        f"worker{rank}",
        rank=rank,
        world_size=size,
        rpc_backend_options=rpc.RpcBackendOptions(**options),
    )


def _main(function, rank, size, environment, host, pipe):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        if host:
            enter(host)
        pipe.send((True, function(rank, size)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


@contextlib.contextmanager
def started(function, ranks, size, port, hosts=(), **environment):
    """Runs `function(rank, size)` in a process a rank; yields their results.

    The results are read by calling what this yields. A process that dies gives
    None, and one that raises fails the test.
    """
    master = hosts[0].address if hosts else "127.0.0.1"
    environment |= {"MASTER_ADDR": master, "MASTER_PORT": str(port)}
    children = []

    def result_of(pipe):
        assert pipe.poll(120), "a worker hangs"
        try:
            succeeded, result = pipe.recv()
        except EOFError:
            return None
        assert succeeded, result
        return result

    try:
        for rank in ranks:
            host = hosts[rank % len(hosts)] if hosts else None
            ours, theirs = processes.Pipe(duplex=False)
            arguments = function, rank, size, environment, host, theirs
            child = processes.Process(target=_main, args=arguments)
            child.start()
            theirs.close()
            children.append((child, ours))
        yield lambda: [result_of(pipe) for _, pipe in children]
    finally:
        for child, _ in children:
            child.kill()
            child.join()


def run_job(function, size, hosts=(), **environment):
    """The results of `function(rank, size)` on every rank."""
    port = free_port()
    with started(
        function, range(size), size, port, hosts, **environment
    ) as run:
        return run()


def _serve(rank, size):
    init(rank, size, num_worker_threads=4)
    rpc.shutdown()
    return True


@contextlib.contextmanager
def job_around_this_process(size):
    """Makes this process worker0 of a job whose other workers only serve."""
    port = free_port()
    with started(_serve, range(1, size), size, port) as results:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        try:
            init(0, size, num_worker_threads=4)
        finally:
            del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        yield
        rpc.shutdown(timeout=60)
        assert all(results())


def holds_nothing(size):
    """Whether every worker comes to have no reference, call or context."""

    def is_drained():
        counts = [rpc.rpc_sync(rank, rpc.statistics) for rank in range(1, size)]
        return not any(map(any, [*counts, rpc.statistics()]))

    return eventually(is_drained)

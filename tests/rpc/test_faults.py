import ctypes
import functools
import os
import signal
import socket
import threading

import pytest
import torch

from costep import CommError, UsageError, rpc
from tests.rpc.workers import eventually, init, run_job

kept = []


def keep(rref):
    kept.append(rref)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def shutdown_names(rank):
    with pytest.raises(CommError, match=f"not every worker.*'worker{rank}'"):
        rpc.shutdown()
    return "raised"


def killed(rank, size):
    init(rank, size, rpc_timeout=0, heartbeat_timeout=0)
    if rank == 0:
        rpc.rpc_sync(2, keep, (rpc.remote(1, torch.ones, (1 << 20,)),))
        theirs = rpc.remote(2, threading.Event)
        pending = theirs.rpc_async().wait()
        for call in (
            lambda: rpc.rpc_sync(2, die),
            pending.wait,
            lambda: rpc.rpc_sync(2, os.getpid),
            theirs.to_here,
            lambda: rpc.remote(2, os.getpid).to_here(),
            lambda: rpc.rpc_sync(1, rpc.rpc_sync, (2, os.getpid)),
        ):
            with pytest.raises(CommError, match=r"'worker2' .* has died"):
                call()
        # What the dead worker held is freed, and the others go on.
        assert eventually(lambda: not any(rpc.rpc_sync(1, rpc.statistics)))
    return shutdown_names(2)


def test_a_killed_worker():
    assert run_job(killed, 3) == ["raised", "raised", None]


def fork_and_die(pipe):
    if os.fork() == 0:
        pipe.read_bytes()  # Keeps the worker's sockets open until it is told.
        os._exit(0)
    die()


def outlived(pipe, rank, size):
    init(rank, size, heartbeat_timeout=0)
    if rank == 0:
        try:
            with pytest.raises(CommError, match="has died"):
                rpc.rpc_sync(1, fork_and_die, (pipe,))
        finally:
            pipe.write_bytes(b"")
    return shutdown_names(1)


def test_a_killed_worker_whose_child_lives_on(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert run_job(functools.partial(outlived, pipe), 2) == ["raised", None]


def killed_in_shutdown(victim, rank, size):
    init(rank, size, heartbeat_timeout=0)
    if rank == victim:
        # Its own call keeps the shutdown open until it dies.
        rpc.remote(rank, threading.Event).rpc_async(timeout=0).wait()
        threading.Timer(0.3, die).start()
    return shutdown_names(victim)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_worker_dies_during_shutdown(victim):
    results = run_job(functools.partial(killed_in_shutdown, victim), 3)
    assert results == [None if r == victim else "raised" for r in range(3)]


def frozen(rank, size):
    init(rank, size, heartbeat_timeout=2)
    if rank == 2:
        with pytest.raises(CommError, match="given this worker up"):
            rpc.shutdown()
        return "expelled"
    if rank == 0:
        pid = rpc.rpc_sync(2, os.getpid)
        os.kill(pid, signal.SIGSTOP)
        try:
            assert eventually(lambda: is_stopped(pid))
            with pytest.raises(CommError, match="timed out"):
                rpc.rpc_sync(2, os.getpid, timeout=0.1)
            assert rpc.rpc_sync(1, abs, (-1,)) == 1
            with pytest.raises(
                CommError, match=r"'worker2'.* (frozen|cut off)"
            ):
                rpc.rpc_sync(2, os.getpid, timeout=0)
            return shutdown_names(2)
        finally:
            os.kill(pid, signal.SIGCONT)
    return shutdown_names(2)


def is_stopped(pid):
    def state(thread):
        with open(f"/proc/{pid}/task/{thread}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0]

    return {state(thread) for thread in os.listdir(f"/proc/{pid}/task")} == {
        "T"
    }


def test_a_frozen_worker():
    assert run_job(frozen, 3) == ["raised", "raised", "expelled"]


def hold_the_gil(seconds):
    return ctypes.PyDLL(None).sleep(seconds)


def busy(rank, size):
    init(rank, size, heartbeat_timeout=1.5)
    result = rpc.rpc_sync(1, hold_the_gil, (3,)) if rank == 0 else 0
    rpc.shutdown()
    return result


def test_a_worker_that_holds_the_gil_is_not_frozen():
    assert run_job(busy, 2) == [0, 0]


def interrupted(rank, size):
    init(rank, size)
    if rank == 1:
        with pytest.raises(CommError, match="without calling shutdown"):
            rpc.remote(0, threading.Event).rpc_sync(timeout=0).wait()
        return shutdown_names(0)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        rpc.shutdown()
    return "interrupted"


def test_shutdown_yields_to_ctrl_c():
    assert run_job(interrupted, 2) == ["interrupted", "raised"]


def forks(rank, size):
    init(rank, size)
    rref = rpc.remote(1 - rank, torch.arange, (1 << 16,))
    held = rref.to_here()
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(UsageError, match="forked child"):
                rref.to_here()
            del rref, held
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    rpc.rpc_sync(1 - rank, torch.zeros_like, (held,))
    intact = torch.equal(held, rref.to_here())
    rpc.shutdown()
    return intact


def test_a_forked_child_disturbs_nothing():
    assert run_job(forks, 2) == [True, True]


def forks_with_tensors(rank, size):
    init(rank, size)
    expected = torch.arange(1 << 16)
    kept, dropped = (
        rpc.rpc_sync(1 - rank, torch.arange, (1 << 16,)) for _ in range(2)
    )
    go, say_go = os.pipe()
    if (child := os.fork()) == 0:
        os.read(go, 1)
        is_intact = (dropped.numpy() == expected.numpy()).all()
        is_intact &= kept[0].item() == 0
        kept.numpy()[1:] = -2
        os._exit(0 if is_intact else 1)
    kept[0] = expected[0] = -1
    del dropped
    for _ in range(4):  # which would take the block that is free now
        assert not rpc.rpc_sync(1 - rank, torch.zeros_like, (kept,)).any()
    os.write(say_go, b".")
    status = os.waitpid(child, 0)[1]
    rpc.shutdown()
    return status, torch.equal(kept, expected)


def test_a_forked_child_has_its_own_copy_of_a_received_tensor():
    assert run_job(forks_with_tensors, 2) == [(0, True)] * 2


def test_a_frozen_store_is_no_hang():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"tcp://127.0.0.1:{mute.getsockname()[1]}"
        options = rpc.RpcBackendOptions(init_method=url, init_timeout=0.5)
        with pytest.raises(CommError, match="has not answered"):
            rpc.init_rpc("w", None, 1, 2, options)

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from costep import CommError, UsageError, rpc
from tests.rpc.workers import eventually, init, run_job
from tests.support import free_port, run

EXAMPLES = Path(__file__).parents[2] / "examples"


def neighbours_name(rank, size):
    return rpc.rpc_sync((rank + 1) % size, rpc.get_worker_info).name


def restart(method, rank, size):
    names = []
    for _ in range(3):
        init(rank, size, init_method=method.format(**os.environ))
        names.append(neighbours_name(rank, size))
        rpc.shutdown()
    return names


@pytest.mark.parametrize(
    "method", ["env://", "tcp://127.0.0.1:{MASTER_PORT}", "file://{FILE}"]
)
def test_each_init_method_starts_again_after_shutdown(method, tmp_path):
    results = run_job(
        functools.partial(restart, method), 2, FILE=str(tmp_path / "store")
    )
    assert results == [["worker1"] * 3, ["worker0"] * 3]


def with_padded_settings(method, rank, size):
    os.environ.update(RANK=f" {rank}", WORLD_SIZE=f"{size}\r")
    options = rpc.RpcBackendOptions(init_method=method.format(**os.environ))
    rpc.init_rpc(f"worker{rank}", rpc_backend_options=options)
    name = neighbours_name(rank, size)
    rpc.shutdown()
    return name


@pytest.mark.parametrize("method", ["env://", "tcp://127.0.0.1:{MASTER_PORT}"])
def test_white_space_around_a_setting_does_not_count(method):
    names = run_job(functools.partial(with_padded_settings, method), 2)
    assert names == ["worker1", "worker0"]


def restarted_unevenly(rank, size):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
    if rank == 0:  # This attempt leaves its keys in the store.
        with pytest.raises(CommError, match="for rank 1 to join"):
            init(rank, size, init_timeout=0.2)
        Path(os.environ["FILE"]).touch()
    assert eventually(Path(os.environ["FILE"]).exists)
    return restart("env://", rank, size)


def test_workers_meet_whatever_their_earlier_attempts(tmp_path):
    results = run_job(restarted_unevenly, 2, FILE=str(tmp_path / "sign"))
    assert results == [["worker1"] * 3, ["worker0"] * 3]


def start_twice(rank, size):
    """Rank 1 stays away until one of two threads of rank 0 is refused."""
    sign = Path(os.environ["FILE"])
    if rank == 1:
        assert eventually(sign.exists)
        init(rank, size)
    else:
        with ThreadPoolExecutor(2) as threads:
            starts = [threads.submit(init, rank, size) for _ in range(2)]
            with pytest.raises(UsageError, match="thread ranks"):
                next(as_completed(starts, 60)).result()
            sign.touch()
    name = neighbours_name(rank, size)
    rpc.shutdown()
    return name


def test_a_second_thread_cannot_start_a_worker(tmp_path):
    names = run_job(start_twice, 2, FILE=str(tmp_path / "sign"))
    assert names == ["worker1", "worker0"]


def flood_itself(rank, size):
    init(rank, size, num_worker_threads=1, max_queued_bytes=4096)
    futures = [rpc.rpc_async(rank, abs, (-i,)) for i in range(300)]
    results = [future.wait() for future in futures]
    rpc.shutdown()
    return results


def test_a_small_call_that_waits_for_room_lets_python_run():
    assert run_job(flood_itself, 1) == [list(range(300))]


def beside_a_group(order, rank, size):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    if order == "group's store":
        port = os.environ["MASTER_PORT"]
        for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"):
            del os.environ[name]
        method = f"tcp://127.0.0.1:{port}"
        dist.init_process_group("gloo", method, rank=rank, world_size=size)
    if order == "group first":
        dist.init_process_group("gloo")
    rpc.init_rpc(f"worker{rank}")
    if order == "rpc first":
        dist.init_process_group("gloo")
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    name = neighbours_name(rank, size)
    rpc.shutdown()
    return name, total.item()


@pytest.mark.parametrize("order", ["group first", "rpc first", "group's store"])
def test_beside_a_process_group(order):
    results = run_job(functools.partial(beside_a_group, order), 2)
    assert results == [("worker1", 3), ("worker0", 3)]


def listening_ports(rank, size):
    init(rank, size, init_method=f"file://{os.environ['FILE']}")
    tables = (Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6"))
    sockets = [row for table in tables for row in table.splitlines()[1:]]
    rpc.shutdown()
    return sockets


def test_one_host_opens_no_port(hosts, tmp_path):
    store = str(tmp_path / "store")
    assert run_job(listening_ports, 2, hosts[:1], FILE=store) == [[], []]


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="init_rpc"):
        rpc.rpc_sync(0, print)
    with pytest.raises(UsageError, match="'no spaces'"):
        rpc.init_rpc("no spaces")
    with pytest.raises(UsageError, match="both rank and world_size"):
        rpc.init_rpc("a", rank=1)
    with pytest.raises(UsageError, match="rank 2 and world_size 2"):
        rpc.init_rpc("a", rank=2, world_size=2)
    with pytest.raises(TypeError, match="BackendType"):
        rpc.init_rpc("a", backend="gloo")
    options = rpc.TensorPipeRpcBackendOptions()
    options.set_device_map("b", {0: 1, 1: 1})
    with pytest.raises(UsageError, match="two devices to cuda:1"):
        rpc.init_rpc("a", rpc.BackendType.TENSORPIPE, 0, 1, options)


def test_a_process_exits_cleanly_with_a_function_stuck_and_no_shutdown():
    script = """
import threading
from costep import rpc
rpc.init_rpc("alone")
event = rpc.remote(0, threading.Event)
stuck = event.rpc_async().wait()
print(event.rpc_sync().is_set())
"""
    result = run(sys.executable, "-c", script)
    assert (result.returncode, result.stdout) == (0, "False\n"), result.stderr


def test_pytorchs_spawn_shows_the_error_of_the_worker_that_failed():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    result = run(
        sys.executable, Path(__file__).with_name("failing_job.py"), **meeting
    )
    assert "ValueError: the first cause" in result.stderr


def test_a_python_trainer_drives_a_cpp_worker():
    either = f"""
        if [ "$RANK" = 0 ]; then exec rpc_table
        else exec {sys.executable} {EXAMPLES / "rpc_table.py"}; fi"""
    result = run("costep-run", "-n", 2, "sh", "-c", either)
    assert result.returncode == 0, result.stderr
    assert "[[0.0, 0.0], [1.0, 2.0]]" in result.stdout
    assert "{'lookups': 1, 'rows': 10}" in result.stdout
    assert "IndexError" in result.stdout

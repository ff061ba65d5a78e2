"""costep.spawn, with threads and with processes."""

import functools
import os
import random
import signal
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import costep
from costep import _spawn_threads


def total(rank):
    x = torch.tensor([rank + 1.0])
    dist.all_reduce(x)
    return x


class TwoArgumentsError(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} at {where}")


def raises_on_one(rank):
    if rank == 1:
        raise TwoArgumentsError("bad batch", 7)
    dist.barrier()


def dies_on_one(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def test_processes_return_tensors():
    assert costep.spawn(total, 2) == [3, 3]


def test_a_process_error_arrives_with_its_traceback():
    with pytest.raises(RuntimeError, match="bad batch at 7") as caught:
        costep.spawn(raises_on_one, 2)
    assert "in raises_on_one" in caught.value.__notes__[0]


def test_a_killed_process_is_named():
    with pytest.raises(RuntimeError, match="rank 1 ended on SIGKILL"):
        costep.spawn(dies_on_one, 2)


def test_bad_arguments_are_named():
    with pytest.raises(costep.UsageError, match="threads=True"):
        costep.spawn(lambda rank: rank, 2)
    with pytest.raises(costep.UsageError, match="world_size"):
        costep.spawn(total, 0)


def test_threads_work_again_after_a_failure_and_leave_nothing():
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(3):
        with pytest.raises(TwoArgumentsError, match="bad batch"):
            costep.spawn(raises_on_one, 3, threads=True)
        assert costep.spawn(total, 3, threads=True) == [6, 6, 6]
    assert not [t for t in threading.enumerate() if "costep rank" in t.name]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_failure_wakes_ranks_in_other_groups():
    def work(rank):
        pair = dist.new_group([0, 1])
        dist.barrier()
        if rank == 2:
            raise KeyError("lost")
        dist.recv(torch.ones(1), 1 - rank, group=pair)

    with pytest.raises(KeyError, match="lost") as caught:
        costep.spawn(work, 3, threads=True)
    assert len(caught.value.__notes__) == 1, "no rank was left running"


def test_a_stuck_thread_is_reported(monkeypatch):
    monkeypatch.setattr(_spawn_threads, "GRACE_SECONDS", 0.2)
    release, seen = threading.Event(), []

    def stuck_on_zero(rank):
        dist.barrier()
        if rank == 1:
            raise KeyError("lost")
        release.wait()
        seen.append(dist.get_world_size())

    with pytest.raises(KeyError) as caught:
        costep.spawn(stuck_on_zero, 2, threads=True)
    release.set()
    for thread in threading.enumerate():
        if "costep rank" in thread.name:
            thread.join()
    assert seen == [2], "it keeps its own world"
    assert "rank 0 is still running" in caught.value.__notes__[-1]
    assert "stuck_on_zero" in caught.value.__notes__[-1]


def test_ctrl_c_ends_busy_threads():
    def forever(rank):
        if rank == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while True:
            dist.barrier()

    with pytest.raises(KeyboardInterrupt) as caught:
        costep.spawn(forever, 2, threads=True)
    assert not hasattr(caught.value, "__notes__"), "no rank was left running"


def test_each_thread_has_its_own_generator():
    def draw(rank):
        torch.manual_seed(rank % 2)
        layer = torch.nn.Linear(9, 9)
        with torch.random.fork_rng():
            torch.rand(5)
        dropped = [torch.dropout(layer.weight, 0.5, True) for _ in range(50)]
        return torch.stack(dropped).detach()

    expected = [draw(rank) for rank in range(4)]
    state = torch.get_rng_state()
    drawn = costep.spawn(draw, 4, threads=True)
    torch.testing.assert_close(drawn, expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_thread_splits_a_dataset_as_a_process_would():
    def split(rank, between=lambda: None):
        torch.manual_seed(rank % 2)
        between()
        return torch.utils.data.random_split(range(20), [5, 15])[0].indices

    drawn = costep.spawn(lambda r: split(r, dist.barrier), 4, threads=True)
    assert drawn == [split(rank) for rank in range(4)]


def test_a_thread_leaves_other_libraries_random_numbers_working():
    def draw(_rank):
        noisy = torch.compile(lambda x: x + random.random(), backend="eager")
        np.random.seed(0)
        hidden = np.random.mtrand._rand  # which SciPy draws from
        return {noisy(torch.zeros(1)).item() for _ in range(3)}, hidden.rand()

    ((noise, number),) = costep.spawn(draw, 1, threads=True)
    assert len(noise) == 3
    assert number == np.random.RandomState(0).rand()


def test_the_callers_own_state_is_left_alone():
    hook = sys.excepthook
    dist.init_process_group(
        "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    try:
        before = dist.group.WORLD, sys.excepthook, torch.get_num_threads()
        assert costep.spawn(total, 2, threads=True) == [3, 3]
        assert (
            dist.group.WORLD,
            sys.excepthook,
            torch.get_num_threads(),
        ) == before
        assert dist.get_backend() == "gloo"
        assert costep.functional.all_reduce(torch.ones(1)) == 1
        name = dist.group.WORLD.group_name
        assert dist.distributed_c10d._resolve_process_group(name) is before[0]
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def test_an_exit_of_a_rank_does_not_exit_the_caller():
    with pytest.raises(RuntimeError, match=r"called sys.exit\(0\)"):
        costep.spawn(lambda rank: sys.exit(0), 2, threads=True)


def test_a_thread_that_a_rank_starts_has_its_groups():
    def work(rank):
        x = torch.tensor([rank + 5])
        with ThreadPoolExecutor(1) as pool:
            pool.submit(dist.broadcast, x, 1).result()
        return x.item()

    assert costep.spawn(work, 2, threads=True) == [6, 6]


def test_higher_order_operators_run_on_threads():
    def branch(rank):
        x = torch.tensor([2.0])
        cond = torch.ops.higher_order.cond
        return cond(x > 0, torch.neg, torch.square, (x,)).item()

    assert costep.spawn(branch, 1, threads=True) == [-2]


@pytest.mark.parametrize("call", [dist.barrier, dist.new_group])
def test_a_rank_that_has_returned_is_noticed(call):
    def work(rank):
        # The graph of this result holds the group.
        y = costep.functional.all_reduce(torch.ones(1, requires_grad=True))
        if rank == 1:
            with pytest.raises(costep.CommError, match="rank 0 has left"):
                call()
        return y

    assert costep.spawn(work, 2, threads=True) == [2, 2]


def test_processes_refuse_a_function_from_a_notebook(monkeypatch):
    notebook = types.ModuleType("__main__")
    exec("def train(rank, rate): pass", vars(notebook))
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    with pytest.raises(costep.UsageError, match=r"interactively.*threads=True"):
        costep.spawn(functools.partial(notebook.train, rate=1), 2)


def test_a_second_init_process_group_is_explained():
    with pytest.raises(ValueError, match="twice") as raised:
        costep.spawn(lambda _: dist.init_process_group("costep"), 1, True)
    assert "remove that call" in raised.value.__notes__[-1]


def test_a_failure_stops_ranks_that_are_busy_in_a_channel_of_their_own():
    training, stopped = threading.Event(), []

    def work(rank):
        pair = dist.new_group([0, 1])
        if rank == 2:
            training.wait()
            raise KeyError("the cause")
        model = torch.nn.Linear(2, 2)
        ddp = costep.DistributedDataParallel(model, process_group=pair)
        with pytest.raises(RuntimeError, match="the cause"):
            for step in range(10**5):
                ddp(torch.ones(2)).sum().backward()
                if step == 3:
                    training.set()
        stopped.append(rank)

    with pytest.raises(KeyError):
        costep.spawn(work, 3, threads=True)
    assert sorted(stopped) == [0, 1]


def meet_both_ways(rank):
    costep.rpc.init_rpc(str(rank))  # through COSTEP_STORE
    dist.all_reduce(x := torch.tensor(rank + 1), group=dist.new_group())
    costep.rpc.shutdown()
    return x.item()


def test_the_launchers_store_and_the_groups_are_apart():
    assert costep.spawn(meet_both_ways, 2) == [3, 3]

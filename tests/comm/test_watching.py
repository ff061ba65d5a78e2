"""Counters, timings, and the line about a long wait."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import costep


@pytest.fixture(params=["auto", "gloo"])
def transport(request, monkeypatch):
    monkeypatch.setenv("COSTEP_BACKEND", request.param)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_wrappers_traffic_is_counted(transport, sharded):
    def train(rank):
        model = costep.DistributedDataParallel(nn.Linear(500, 200))
        optimizer = costep.optim.SGD(model.parameters())
        model.fuse_optimizer(optimizer, shard_gradients=sharded)
        before = costep.counters()
        for _ in range(4):
            model(torch.ones(500)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (costep.counters().bytes - before.bytes) / (4 * 4 * 501 * 200)

    for passes_a_step in costep.spawn(train, 2, threads=True):
        assert 1 <= passes_a_step < 1.6


def test_timings_tell_waiting_from_the_wire(transport):
    """Sleeps give lower bounds, which hold on a busy machine too."""

    def train(rank):
        model = costep.DistributedDataParallel(nn.Linear(3, 3))
        costep.timings()
        start = time.perf_counter()
        for step in range(6):
            time.sleep(0.1 * (step % 3 == rank) + 0.1 * (rank == 2))
            model(torch.ones(3)).sum().backward()
        return time.perf_counter() - start, costep.timings(), costep.timings()

    results = costep.spawn(train, 3, threads=True)
    seconds, timings, after = results[0]
    assert all(each[1] == timings for each in results)
    assert timings.slowest == 2 == timings.numbers["slowest_rank"]
    assert timings.ranks[2].compute >= 0.8
    for own in timings.ranks[:2]:
        assert own.compute >= 0.2 and own.waiting >= 0.3 > own.wire
        assert own.bytes >= 6 * 12 * 4
    assert sum(timings.ranks[0][:3]) >= seconds
    assert timings.numbers["rank1/waiting"] == timings.ranks[1].waiting
    assert re.fullmatch(r"rank +compute.*\n.*\n.*\n +2 .*slowest", str(timings))
    assert after.ranks[2].compute < timings.ranks[2].compute


def test_a_long_run_of_calls_keeps_waiting_apart():
    def work(rank):
        costep.timings()
        for call in range(3000):
            time.sleep(0.2 * (call == 1000 + 1000 * rank))
            dist.barrier()
        return costep.timings()

    for own in costep.spawn(work, 2, threads=True)[0].ranks:
        assert own.waiting >= 0.15


def test_a_slow_wait_names_who_is_missing(transport, monkeypatch, capfd):
    monkeypatch.setenv("COSTEP_SLOW_WAIT", " 1")

    def work(rank):
        pair = dist.new_group([2, 3])
        dist.broadcast(torch.ones(1), 0)
        if rank == 2:
            time.sleep(2.5)
        if rank >= 2:
            dist.barrier(pair)
        dist.all_reduce(torch.ones(1))

    costep.spawn(work, 4, threads=True)
    lines = sorted(capfd.readouterr().err.splitlines())
    assert lines == [
        "costep: rank 0 has waited 1 s in all_reduce (call 2) for rank 2, "
        "which last took part in broadcast (call 1); and for rank 3, which "
        "waits in barrier (call 1) of a subgroup",
        "costep: rank 3 has waited 1 s in barrier (call 1) of a subgroup for "
        "rank 2, which has made no call in this group yet",
    ]


def test_a_slow_message_is_reported_too(monkeypatch, capfd):
    monkeypatch.setenv("COSTEP_SLOW_WAIT", "1")

    def work(rank):
        time.sleep(2 * rank)
        (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)

    costep.spawn(work, 2, threads=True)
    (line,) = capfd.readouterr().err.splitlines()
    assert "in a receive from rank 1 with tag 0 for rank 1" in line


def test_every_error_has_one_base():
    for kind in (
        costep.UsageError,
        costep.CommError,
        costep.checkpoint.CheckpointError,
    ):
        assert issubclass(kind, costep.Error)


@pytest.mark.parametrize("bucket_cap_mb", [None, 0.001])
def test_a_rank_out_of_batches_is_no_hang(
    transport, monkeypatch, bucket_cap_mb
):
    monkeypatch.setenv("COSTEP_SLOW_WAIT", "3")

    def train(rank):
        net = nn.Sequential(*(nn.Linear(40, 40) for _ in range(3)))
        model = costep.DistributedDataParallel(net, bucket_cap_mb=bucket_cap_mb)
        with pytest.raises(costep.CommError) as raised:
            for _ in range(3 + (rank > 0)):
                model(torch.ones(40)).sum().backward()
            dist.barrier()
        finished.wait()  # so that no rank learns it from another's exit
        return str(raised.value)

    finished = threading.Barrier(3, timeout=60)
    errors = costep.spawn(train, 3, threads=True)
    cause = r"wait for each other: .*rank 0 waits in barrier \(call \d+\)"
    assert re.search(cause, errors[0])
    assert any(re.search(cause, error) for error in errors[1:])


@pytest.mark.parametrize("way_out", ["async", "thread", "timeout", "message"])
def test_calls_in_another_order_are_no_deadlock_if_one_can_go_on(
    monkeypatch, way_out
):
    monkeypatch.setenv("COSTEP_SLOW_WAIT", "1")

    def work(rank):
        group = dist.new_group()
        model = costep.DistributedDataParallel(nn.Linear(1, 1))

        def train(delay=0):
            time.sleep(delay)
            model(torch.tensor([2.0 * rank])).sum().backward()

        dist.barrier(group)
        if way_out == "thread" and rank == 0:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(train).result()
                pool.submit(train, 1)
                dist.barrier(group)
            return model.module.weight.grad.item()
        train()
        if rank == 1:
            if way_out == "message":
                late = threading.Timer(1, dist.send, (torch.ones(1), 0, group))
                late.start()
            train()
            dist.barrier(group)
            return model.module.weight.grad.item()
        started = dist.barrier(group, async_op=True)
        if way_out == "timeout":
            with pytest.raises(costep.CommError, match="still running"):
                started.wait(timedelta(seconds=1))
        elif way_out == "message":
            dist.recv(torch.ones(1), 1, group)
        train(1 if way_out == "async" else 0)
        started.wait()
        return model.module.weight.grad.item()

    assert costep.spawn(work, 2, threads=True) == [2, 2]


def test_a_new_thread_may_take_over_one_of_the_users_groups(monkeypatch):
    monkeypatch.setenv("COSTEP_SLOW_WAIT", "1")

    def work(rank):
        data, x = dist.new_group(), torch.tensor([7.0 + rank])
        dist.barrier(data)
        loader = threading.Timer(1, dist.broadcast, (x, 0, data))
        loader.start() if rank == 0 else dist.broadcast(x, 0, data)
        dist.barrier()
        return x.item()

    assert costep.spawn(work, 2, threads=True) == [7, 7]

"""The gradient hook, and whole runs beside PyTorch's."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as pt
from torch.distributed.algorithms.model_averaging import (
    averagers,
    hierarchical_model_averager,
)
from torch.distributed.optim import PostLocalSGDOptimizer as TheirOptimizer

import costep
from costep.averaging import (
    HierarchicalModelAverager,
    PeriodicModelAverager,
    PostLocalSGDState,
    post_local_sgd,
    post_localSGD_hook,
)
from costep.optim import PostLocalSGDOptimizer
from tests.averaging.support import (
    alike,
    assert_identical,
    assert_same,
    loss_at,
    make_model,
    on_ranks,
    own_subgroup,
    steps_alike,
    train,
    weights,
)

WARMUP = 3


def adam(model, library=costep.optim):
    return library.AdamW(model.parameters(), lr=0.02)


def their_run(averager, subgroup, allreduce=True):
    ddp = torch.nn.parallel.DistributedDataParallel(make_model())
    state = pt.PostLocalSGDState(None, subgroup, WARMUP, allreduce)
    ddp.register_comm_hook(state, pt.post_localSGD_hook)
    return ddp, TheirOptimizer(adam(ddp, torch.optim), averager)


def our_run(wrap, averager, subgroup, allreduce=True):
    """As a user of PyTorch would write it."""
    ddp = wrap(make_model())
    state = PostLocalSGDState(None, subgroup, WARMUP, allreduce)
    ddp.register_comm_hook(state, post_localSGD_hook)
    return ddp, PostLocalSGDOptimizer(adam(ddp), averager)


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize("kind", ["subgroups", "alone", "hierarchical"])
def test_weights_match_pytorch_step_for_step(wrap, size, kind):
    ours, theirs = PeriodicModelAverager, averagers.PeriodicModelAverager
    schedule = 4
    if kind == "hierarchical":
        ours = HierarchicalModelAverager
        theirs = hierarchical_model_averager.HierarchicalModelAverager
        schedule = {2: size // 2, 4: size}

    def work(rank):
        options = own_subgroup(2), kind != "alone"
        expected = train(
            *their_run(theirs(schedule, WARMUP), *options), range(13)
        )
        actual = train(
            *our_run(wrap, ours(schedule, WARMUP), *options), range(13)
        )
        assert_same(actual, expected)
        return actual

    averaged = [4, 8, 12] if kind == "hierarchical" else [3, 7, 11]
    assert steps_alike(on_ranks(size, work)) == [0, 1, 2, *averaged]


@pytest.mark.parametrize("subgroup", ["the world", "the host"])
@pytest.mark.usefixtures("device")
def test_one_subgroup_of_all_ranks_is_data_parallel(wrap, subgroup):
    def work(rank):
        plain = wrap(make_model())
        expected = train(plain, adam(plain), range(9))
        group = dist.group.WORLD if subgroup == "the world" else None
        run = our_run(wrap, PeriodicModelAverager(4, WARMUP), group)
        assert_same(train(*run, range(9)), expected)

    on_ranks(3, work)


@pytest.mark.parametrize("stop", [2, 6])
def test_a_resumed_run_keeps_the_schedule_of_hook_and_averager(wrap, stop):
    def work(rank):
        def start():
            averager = PeriodicModelAverager(4, WARMUP)
            return our_run(wrap, averager, None, allreduce=False)

        ddp, optimizer = start()
        train(ddp, optimizer, range(stop))
        saved = copy.deepcopy((ddp.state_dict(), optimizer.state_dict()))
        expected = train(ddp, optimizer, range(stop, 12))
        ddp, optimizer = start()
        ddp.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        assert_identical(train(ddp, optimizer, range(stop, 12)), expected)

    on_ranks(2, work)


def test_state_moves_to_and_from_pytorch(wrap):
    def work(rank):
        pair = own_subgroup(2)
        theirs = their_run(averagers.PeriodicModelAverager(4, WARMUP), pair)
        ours = our_run(wrap, PeriodicModelAverager(4, WARMUP), pair)
        train(*theirs, range(5))
        for step, source, target in (5, theirs, ours), (10, ours, theirs):
            for old, new in zip(source, target, strict=True):
                new.load_state_dict(copy.deepcopy(old.state_dict()))
            steps = range(step, step + 5)
            assert_same(train(*target, steps), train(*source, steps))

    on_ranks(4, work)


def test_without_an_optimizer_the_hook_counts_passes(wrap):
    state = PostLocalSGDState(None, None, 2, False)  # before the ranks exist

    def work(rank):
        ddp, own = wrap(make_model()), pickle.loads(pickle.dumps(state))
        ddp.register_comm_hook(own, post_localSGD_hook)
        history = train(ddp, adam(ddp), range(4))
        assert own.iter == 2
        return history

    assert steps_alike(on_ranks(2, work)) == [0, 1]


def test_two_different_warm_ups_are_refused(wrap):
    def work(rank):
        run = our_run(wrap, PeriodicModelAverager(4, WARMUP + 2), None)
        train(*run, range(1))

    with pytest.raises(RuntimeError, match=r"at step 3, but .* is 5"):
        on_ranks(2, work)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda rank: (-1, True), "negative step"),
        (lambda rank: (rank, True), "rank 1 has a start at step 1"),
        (lambda rank: (1, rank == 0), "rank 1 has .* within no group"),
    ],
)
def test_bad_hook_schedules_are_refused(arguments, message):
    def work(rank):
        with pytest.raises(costep.UsageError, match=message):
            PostLocalSGDState(None, None, *arguments(rank))

    on_ranks(2, work)


def test_the_set_up_equals_its_parts(wrap):
    def work(rank):
        pair, ddp = own_subgroup(2), wrap(make_model())
        averager = PeriodicModelAverager(4, WARMUP)
        optimizer = post_local_sgd(ddp, adam(ddp), averager, subgroup=pair)
        theirs = their_run(averagers.PeriodicModelAverager(4, WARMUP), pair)
        assert_same(train(ddp, optimizer, range(9)), train(*theirs, range(9)))

    on_ranks(4, work)


def test_after_the_set_up_ranks_meet_only_to_average(wrap):
    """Rank 1 does not start the local steps until rank 0 has ended them."""

    def work(rank):
        ddp = wrap(make_model(norm=True))
        optimizer = post_local_sgd(
            ddp,
            adam(ddp),
            PeriodicModelAverager(4, WARMUP),
            post_local_gradient_allreduce=False,
        )
        train(ddp, optimizer, range(4))
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        train(ddp, optimizer, range(4, 7))
        if rank == 0:
            dist.send(torch.zeros(1), 1)
        apart = ddp.module[2].running_mean.clone()
        train(ddp, optimizer, range(7, 8))
        return apart, ddp.module[2].running_mean

    apart, together = zip(*on_ranks(2, work), strict=True)
    assert alike(together)
    assert not alike(apart)


def test_the_set_up_names_what_defeats_it(wrap):
    def work(rank):
        model, averager = make_model(), PeriodicModelAverager(4)
        with pytest.raises(TypeError, match="expected a DistributedData"):
            post_local_sgd(model, adam(model), averager)
        ddp = wrap(model, find_unused_parameters=True)
        with pytest.warns(UserWarning, match="meet at every step"):
            post_local_sgd(ddp, adam(ddp), averager)

    on_ranks(1, work)


@pytest.mark.parametrize("first", ["fusing", "hook", "optimizer"])
def test_sharded_gradients_are_refused_whichever_comes_first(first):
    def work(rank):
        ddp = costep.DistributedDataParallel(make_model())
        inner, averager = adam(ddp), PeriodicModelAverager(4)
        if first == "fusing":
            ddp.fuse_optimizer(inner, shard_gradients=True)
            with pytest.raises(costep.UsageError, match="its whole model"):
                post_local_sgd(ddp, inner, averager)
        elif first == "hook":
            post_local_sgd(ddp, inner, averager)
            with pytest.raises(costep.UsageError, match="hook"):
                ddp.fuse_optimizer(inner, shard_gradients=True)
        else:
            optimizer = PostLocalSGDOptimizer(inner, averager)
            ddp.fuse_optimizer(inner, shard_gradients=True)
            with pytest.raises(costep.UsageError, match="its whole model"):
                train(ddp, optimizer, range(1))

    on_ranks(2, work)


@pytest.mark.parametrize("fuses_first", [False, True])
def test_fusing_changes_nothing(fuses_first):
    def work(rank, fuses):
        ddp = costep.DistributedDataParallel(make_model())
        inner = adam(ddp)
        if fuses and fuses_first:
            ddp.fuse_optimizer(inner)
        optimizer = post_local_sgd(
            ddp,
            inner,
            PeriodicModelAverager(4, 2),
            post_local_gradient_allreduce=False,
            average_state=True,
        )
        if fuses and not fuses_first:
            ddp.fuse_optimizer(inner)
        train(ddp, optimizer, range(9))
        return weights(ddp)

    def both(rank):
        assert torch.equal(work(rank, True), work(rank, False))

    on_ranks(2, both)


def test_accumulating_does_not_shorten_the_warm_up(wrap):
    def work(rank):
        averager = PeriodicModelAverager(4, WARMUP)
        ddp, optimizer = our_run(wrap, averager, None, allreduce=False)
        history = []
        for step in range(5):
            optimizer.zero_grad()
            for part in range(3):
                loss_at(ddp, 3 * step + part, rank).backward()
            optimizer.step()
            history.append(weights(ddp))
        return torch.stack(history)

    assert steps_alike(on_ranks(2, work)) == [0, 1, 2, 3]

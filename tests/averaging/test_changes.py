"""Runs whose optimizers, schedules or weights change on the way."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.model_averaging import averagers

import costep
from costep.averaging import (
    DiLoCoAverager,
    PeriodicModelAverager,
    PostLocalSGDState,
    post_local_sgd,
    post_localSGD_hook,
)
from costep.optim import PostLocalSGDOptimizer
from tests.averaging.support import (
    assert_identical,
    assert_same,
    loss_at,
    make_model,
    on_ranks,
    steps_alike,
    train,
    weights,
)


def local_sgd(params, averager):
    return PostLocalSGDOptimizer(torch.optim.SGD(params, 0.1), averager)


def set_up(ddp, params):
    return post_local_sgd(
        ddp,
        torch.optim.SGD(params, 0.1),
        PeriodicModelAverager(2, 1),
        post_local_gradient_allreduce=False,
    )


@pytest.mark.parametrize("part", [slice(1), slice(1, None)])
def test_parameters_that_nothing_averages_are_refused(wrap, part):
    def work(rank):
        ddp = wrap(make_model())
        optimizer = set_up(ddp, ddp.module[part].parameters())
        train(ddp, optimizer, range(1))
        with pytest.raises(Exception, match="no PostLocalSGDOptimizer"):
            train(ddp, optimizer, range(1, 2))
        return weights(ddp)

    assert_identical(*on_ranks(2, work))


def test_a_group_may_join_during_the_warm_up(wrap):
    def work(rank):
        ddp = wrap(make_model())
        optimizer = set_up(ddp, ddp.module[:1].parameters())
        train(ddp, optimizer, range(1))
        optimizer.add_param_group({"params": ddp.module[1:].parameters()})
        return train(ddp, optimizer, range(1, 4))[-1]

    assert_identical(*on_ranks(2, work))


def test_two_wrapped_optimizers_equal_one(wrap):
    def work(rank):
        whole, ddp = wrap(make_model()), wrap(make_model())
        train(whole, set_up(whole, whole.parameters()), range(5))
        first = set_up(ddp, ddp.module[:1].parameters())
        second = local_sgd(
            ddp.module[1:].parameters(), PeriodicModelAverager(2, 1)
        )
        for step in range(5):
            ddp.zero_grad()
            loss_at(ddp, step, rank).backward()
            first.step()
            second.step()
        assert_same(weights(ddp), weights(whole))

    on_ranks(2, work)


@pytest.mark.parametrize(
    ("phases", "synchronous"), [([(3, 1), (3, 6)], 4), ([(3, 4), (0, 3)], 3)]
)
def test_the_hook_follows_a_replaced_optimizer(wrap, phases, synchronous):
    def work(rank):
        model, grads = nn.Linear(1, 1, bias=False), []
        ddp = wrap(model)
        state = PostLocalSGDState(None, None, 3, False)
        ddp.register_comm_hook(state, post_localSGD_hook)
        for warmup, steps in phases:
            averager = PeriodicModelAverager(4, warmup)
            optimizer = local_sgd(model.parameters(), averager)
            for _ in range(steps):
                optimizer.zero_grad()
                ddp(torch.tensor([2.0 * rank])).sum().backward()
                grads.append(model.weight.grad.item())
                optimizer.step()
        assert grads == [1] * synchronous + [2 * rank] * (7 - synchronous)

    on_ranks(2, work)


def test_a_subclass_changes_the_schedule_with_is_due():
    class Shifted(PeriodicModelAverager):
        def is_due(self):
            return self.step == 1 or (self.step != 3 and super().is_due())

    def work(rank):
        model = make_model()
        return train(model, local_sgd(model.parameters(), Shifted(3)), range(7))

    assert steps_alike(on_ranks(2, work)) == [0, 1, 6]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("delay", [0, 1])
def test_diloco_keeps_loaded_weights(delay, by_hand):
    def work(rank):
        model, loaded = make_model(), make_model(seed=1)
        averager = DiLoCoAverager(2, delay=delay)
        optimizer = local_sgd(model.parameters(), averager)
        train(model, optimizer, range(5))
        if by_hand:
            nn.utils.vector_to_parameters(weights(loaded), model.parameters())
            averager.reset()
        else:
            model.load_state_dict(loaded.state_dict())
        assert averager.step == 5
        optimizer.zero_grad()
        for _ in range(8):
            optimizer.step()
        assert_same(weights(model), weights(loaded))

    on_ranks(2, work)


@pytest.mark.parametrize("period", [1, 3])
def test_a_load_of_one_ranks_weights_is_as_a_reset(period):
    def start():
        model = make_model(torch.bfloat16)
        inner = costep.optim.SGD(model.parameters(), 0.1, master_weights=True)
        run = model, PostLocalSGDOptimizer(inner, DiLoCoAverager(period))
        train(*run, range(5))
        return run

    def work(rank):
        ours, by_hand = start(), start()
        for param in by_hand[0].parameters():
            torch.distributed.broadcast(param.detach(), 0)
        by_hand[1].averager.reset()
        ours[0].load_state_dict(by_hand[0].state_dict())
        assert ours[1].state_dict()["averager"]["parameters"] == []
        assert_identical(*(train(*r, range(5, 12)) for r in (ours, by_hand)))

    on_ranks(2, work)


@pytest.mark.parametrize("event", ["swap", "resume", "other model", "no keys"])
def test_loads_that_leave_diloco_as_it_is(event):
    def start():
        model = make_model()
        return model, local_sgd(model.parameters(), DiLoCoAverager(3))

    def work(rank):
        expected = train(*start(), range(12))[5:]
        model, optimizer = start()
        train(model, optimizer, range(5))
        own = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        if event == "swap" and rank == 0:
            model.load_state_dict(make_model(seed=1).state_dict())
            model.load_state_dict(own[0])
        elif event == "resume":
            train(model, optimizer, range(5, 8))
            optimizer.load_state_dict(own[1])
            model.load_state_dict(own[0])
        elif event == "other model":
            make_model().load_state_dict(own[0])
        elif event == "no keys":
            model.load_state_dict({}, strict=False)
        assert_identical(train(model, optimizer, range(5, 12)), expected)

    on_ranks(2, work)


def test_clamped_weights_still_follow_the_outer_rule():
    def work(rank):
        weight = nn.Parameter(torch.zeros((), dtype=torch.float64))
        optimizer = local_sgd([weight], DiLoCoAverager(2))
        for _ in range(3):
            weight.grad = torch.full_like(weight, 1 + 2 * rank)
            optimizer.step()
            with torch.no_grad():
                weight.clamp_(-9, 9)
        return weight.item()

    assert on_ranks(2, work) == [pytest.approx(-0.2 - 0.7 * 1.9 * 0.4)] * 2


@pytest.mark.parametrize("compression", [None, "int8"])
def test_a_pending_change_spares_a_frozen_parameter(compression):
    def work(rank):
        model = make_model()
        averager = DiLoCoAverager(4, delay=2, compression=compression)
        optimizer = local_sgd(model.parameters(), averager)
        train(model, optimizer, range(5))
        optimizer.synchronize()
        before = weights(model[0].requires_grad_(False))
        train(model, optimizer, range(5, 10))
        assert torch.equal(weights(model[0]), before)
        model[0].requires_grad_()
        train(model, optimizer, range(10, 15))
        assert not torch.equal(weights(model[0]), before)

    on_ranks(2, work)


@pytest.mark.parametrize(
    "kind",
    [PeriodicModelAverager, DiLoCoAverager, averagers.PeriodicModelAverager],
)
def test_synchronize_averages_what_was_frozen_in_mid_period(kind):
    def work(rank):
        model = make_model()
        never = weights(model[3].requires_grad_(False))
        optimizer = local_sgd(model.parameters(), kind(4))
        train(model, optimizer, range(3))
        model[0].requires_grad_(False)
        before = train(model, optimizer, range(3, 6))[-1]
        optimizer.synchronize()
        assert_identical(weights(model[3]), never)
        return before, weights(model)

    before, after = zip(*on_ranks(3, work), strict=True)
    assert_same(after, [sum(before) / 3] * 3)

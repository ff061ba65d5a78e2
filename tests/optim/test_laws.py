"""What every rule must do. A new rule needs one row in rules.py."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close

import costep.optim
from tests.optim.rules import (
    ADAFACTOR,
    RULES,
    assert_same,
    clones_of,
    params_of,
    random_params,
    set_grads,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(params=[*RULES, ADAFACTOR], ids=str)
def rule(request):
    return request.param


def test_has_the_signature_and_the_groups_of_torch(rule):
    def arguments(module):
        found = inspect.signature(getattr(module, rule.name)).parameters
        return [(p.name, p.kind, p.default) for p in found.values()]

    known = arguments(torch.optim)
    assert arguments(costep.optim)[: len(known)] == known
    params = random_params()
    ours, theirs = rule.ours(params), rule.theirs(params)
    assert ours.defaults == theirs.defaults
    assert_same(snapshot(ours), snapshot(theirs))


def test_follows_torch_in_weights_and_state(rule, isa):
    params = random_params()
    ours, theirs = rule.ours(params), rule.theirs(clones_of(params))
    rule.train(ours, theirs, steps=10)
    assert_close(snapshot(ours), snapshot(theirs), rtol=1e-9, atol=1e-9)


def test_given_gradients_equal_found_ones(rule):
    params = random_params()
    given, found = rule.ours(params), rule.ours(clones_of(params))
    grads = rule.gradients(params)
    kept = copy.deepcopy(grads)
    given.apply_gradients(grads)
    set_grads(params_of(found), grads)
    found.step()
    assert_same(snapshot(given), snapshot(found))
    assert_same(grads, kept)
    assert all(param.grad is None for param in params)


def test_a_missing_gradient_skips_its_parameter(rule):
    params = random_params()
    ours, theirs = rule.ours(params), rule.theirs(clones_of(params))
    for step in range(6):
        grads = rule.gradients(params)
        grads[step % 2] = None
        ours.apply_gradients(grads)
        set_grads(params_of(theirs), grads)
        theirs.step()
    assert_close(snapshot(ours), snapshot(theirs))


def test_maximizing_is_minimizing_the_negation(rule):
    params = random_params()
    up, down = rule.ours(params, maximize=True), rule.ours(clones_of(params))
    for _ in range(3):
        grads = rule.gradients(params)
        up.apply_gradients(grads)
        down.apply_gradients([-grad for grad in grads])
    assert_same(snapshot(up), snapshot(down))


def test_state_moves_to_torch_and_back_in_mid_training(rule):
    params = random_params()
    unbroken, current = rule.theirs(params), rule.ours(clones_of(params))
    for make in (rule.theirs, rule.ours, rule.theirs):
        rule.train(unbroken, current)
        successor = make(clones_of(params_of(current)), lr=7.0)
        successor.load_state_dict(copy.deepcopy(current.state_dict()))
        current = successor
    rule.train(unbroken, current)
    assert current.param_groups[0]["lr"] == rule.options["lr"]
    assert_close(params_of(current), params)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_continues_on_its_own(rule, duplicate):
    original = rule.ours(
        random_params(torch.bfloat16), master_weights=True, max_grad_norm=2.0
    )
    rule.train(original)
    twin = duplicate(original)
    rule.train(original, twin)
    assert_same(snapshot(twin), snapshot(original))
    before = snapshot(original)
    rule.train(twin)
    assert_same(snapshot(original), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_train_as_float32_does(rule, isa, dtype):
    params = random_params(dtype)
    half = rule.ours(params, master_weights=True)
    full = rule.theirs(clones_of(params, torch.float32))
    rule.train(half, full)
    resumed = rule.ours(params)
    resumed.load_state_dict(half.state_dict())
    rule.train(resumed, full)
    masters = [resumed.state[param]["master_weight"] for param in params]
    assert_close(masters, params_of(full))
    assert_same([master.to(dtype) for master in masters], params)


def test_clipping_equals_clip_grad_norm(rule, isa):
    params = random_params()
    groups = [{"params": params[:1]}, {"params": params[1:]}]
    ours = rule.ours(groups, max_grad_norm=3.0)
    theirs = rule.theirs(clones_of(params))
    for scale in (1.0, 0.01, 5.0):
        grads = rule.gradients(params, scale)
        ours.apply_gradients(grads)
        dense = params_of(theirs)
        set_grads(dense, [grad.to_dense() for grad in grads])
        norm = torch.nn.utils.clip_grad_norm_(dense, 3.0)
        if grads[0].is_sparse:
            set_grads(dense, [param.grad.to_sparse() for param in dense])
        theirs.step()
        assert ours.grad_norm == pytest.approx(norm.item())
    assert_close(params, params_of(theirs))


def test_a_refused_step_changes_nothing(rule):
    params = random_params()
    optimizer = rule.ours(params)
    for _ in range(2):  # before there is any state, and after
        before = snapshot(optimizer)
        *good, last = rule.gradients(params)
        for grads, cause in [
            (good, "given 2 gradients"),
            ([*good, good[0]], "has shape"),
            ([*good, last.float()], "is Float"),
        ]:
            with pytest.raises(costep.UsageError, match=cause):
                optimizer.apply_gradients(grads)
        assert_same(snapshot(optimizer), before)
        rule.train(optimizer)


def test_a_refused_state_changes_nothing(rule):
    source, target = rule.ours(random_params()), rule.ours(random_params())
    rule.train(source, target)
    before = snapshot(target)
    saved = source.state_dict()
    saved["param_groups"][0]["lr"] = 7.0
    saved["state"][2] = saved["state"][0]
    with pytest.raises(ValueError, match="parameter 2 has shape"):
        target.load_state_dict(saved)
    saved["param_groups"][0]["params"].pop()
    with pytest.raises(ValueError, match=r"hold \[2\] parameters"):
        target.load_state_dict(saved)
    assert_same(snapshot(target), before)
    assert target.param_groups[0]["lr"] == rule.options["lr"]


@pytest.mark.parametrize("lr", [-1.0, float("nan"), float("inf"), "fast"])
def test_refuses_a_bad_rate(rule, lr):
    with pytest.raises(ValueError, match="lr must"):
        rule.ours(random_params(), lr=lr)
    with pytest.raises(ValueError, match="lr must"):
        rule.ours([{"params": random_params(), "lr": lr}])


def test_threads_change_no_bit(rule):
    start = [torch.randn(size) for size in (100_003, 5, 40_000)]
    grads = rule.gradients(start)
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            optimizer = rule.ours(clones_of(start), max_grad_norm=1.0)
            optimizer.apply_gradients(grads)
            results.append(snapshot(optimizer))
    finally:
        torch.set_num_threads(threads)
    assert_same(*results)

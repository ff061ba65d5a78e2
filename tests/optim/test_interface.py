"""The optimizer among PyTorch's schedulers, scalers, hooks and habits."""

import copy
import sys
import threading

import pytest
import torch
from torch.optim import lr_scheduler as lrs
from torch.testing import assert_close

import costep.optim
from tests.optim.rules import (
    BY_NAME,
    assert_same,
    clones_of,
    params_of,
    random_params,
    set_grads,
    snapshot,
)

ADAMW = BY_NAME["AdamW"]

SCHEDULERS = {
    "LambdaLR": lambda o: lrs.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: lrs.MultiplicativeLR(o, lambda _: 0.9),
    "StepLR": lambda o: lrs.StepLR(o, 2),
    "MultiStepLR": lambda o: lrs.MultiStepLR(o, [1, 4]),
    "ConstantLR": lrs.ConstantLR,
    "LinearLR": lrs.LinearLR,
    "ExponentialLR": lambda o: lrs.ExponentialLR(o, 0.8),
    "PolynomialLR": lrs.PolynomialLR,
    "CosineAnnealingLR": lambda o: lrs.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: lrs.CosineAnnealingWarmRestarts(
        o, 3
    ),
    "CyclicLR": lambda o: lrs.CyclicLR(o, 0.01, 0.2, step_size_up=2),
    "OneCycleLR": lambda o: lrs.OneCycleLR(o, 0.2, total_steps=9),
    "ReduceLROnPlateau": lambda o: lrs.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lrs.SequentialLR(
        o, [lrs.LinearLR(o), lrs.StepLR(o, 1)], [3]
    ),
    "ChainedScheduler": lambda o: lrs.ChainedScheduler(
        [lrs.LinearLR(o), lrs.StepLR(o, 3)]
    ),
}


def pair(rule=ADAMW, **options):
    params = random_params()
    return rule.ours(params, **options), rule.theirs(
        clones_of(params), **options
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name):
    optimizers = pair()
    schedulers = [SCHEDULERS[name](optimizer) for optimizer in optimizers]
    metric = [1.0] if name == "ReduceLROnPlateau" else []
    for _ in range(7):
        ADAMW.train(*optimizers, steps=1)
        for scheduler in schedulers:
            scheduler.step(*metric)
    assert_close(*map(snapshot, optimizers))


def test_a_schedule_that_ends_on_a_negative_rate():
    optimizer = ADAMW.ours(random_params())
    scheduler = costep.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, total_steps=10, anneal_strategy="linear"
    )
    for _ in range(10):
        ADAMW.train(optimizer, steps=1)
        scheduler.step()
        optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="lr must"):
        optimizer.step()


def test_an_incomplete_state_is_refused():
    optimizer = ADAMW.ours(random_params())
    ADAMW.train(optimizer)
    del first_state(optimizer)["exp_avg_sq"]
    with pytest.raises(ValueError, match="lacks 'exp_avg_sq'"):
        optimizer.step()


def test_modules_can_swap_their_parameters():
    model = torch.nn.Linear(3, 2)
    theirs = ADAMW.theirs(clones_of(model.parameters(), torch.float64))
    ours = ADAMW.ours(model.parameters())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        ADAMW.train(ours, theirs)
        ours.zero_grad()
        model.double()
        ADAMW.train(ours, theirs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_close(list(model.parameters()), params_of(theirs), rtol=0, atol=1e-6)


def test_a_rate_in_a_tensor_is_read_at_each_step():
    lr = torch.tensor(0.1, dtype=torch.float64)
    optimizers = pair(lr=lr)
    ADAMW.train(*optimizers)
    lr.fill_(0.5)
    ADAMW.train(*optimizers)
    assert_close(*map(snapshot, optimizers))


def add_group(optimizer):
    extra = torch.arange(4.0, dtype=torch.float64)
    optimizer.add_param_group({"params": extra, "lr": 0.3})


def swap_parameter(optimizer):
    params = optimizer.param_groups[0]["params"]
    fresh = params[1].detach()[:5].clone()
    state = optimizer.state.pop(params[1])
    optimizer.state[fresh] = {
        name: value[:5].clone() if value.dim() else value
        for name, value in state.items()
    }
    params[1] = fresh


def first_state(optimizer):
    return optimizer.state[params_of(optimizer)[0]]


def move_data(optimizer):
    param = params_of(optimizer)[0]
    param.data = param.data.t().contiguous().t()


@pytest.mark.parametrize(
    "edit",
    [
        add_group,
        swap_parameter,
        move_data,
        lambda o: o.state.clear(),
        lambda o: first_state(o).clear(),
        lambda o: first_state(o)["exp_avg"].mul_(3),
        lambda o: first_state(o).update(exp_avg=first_state(o)["exp_avg"] * 3),
        lambda o: first_state(o).update(step=torch.tensor(40.0)),
        lambda o: o.param_groups[0]["params"].reverse(),
        lambda o: o.param_groups[0].update(betas=(0.5, 0.6), maximize=True),
    ],
)
def test_edits_to_groups_and_state_take_effect(edit):
    optimizers = pair()
    ADAMW.train(*optimizers)
    for optimizer in optimizers:
        edit(optimizer)
    ADAMW.train(*optimizers)
    assert_close(*map(snapshot, optimizers))


def test_a_step_count_of_nan_spoils_only_its_own_parameter():
    optimizers = pair()
    ADAMW.train(*optimizers)
    for optimizer in optimizers:
        first_state(optimizer)["step"].fill_(float("nan"))
    ADAMW.train(*optimizers)
    assert_close(*map(snapshot, optimizers), equal_nan=True)


def test_state_follows_a_parameter_to_another_dtype():
    ours, theirs = pair()
    ADAMW.train(ours, theirs)
    for param in params_of(ours):
        param.data = param.data.float()
    ADAMW.train(ours, theirs)
    assert_close(params_of(ours), clones_of(params_of(theirs), torch.float32))


def test_an_assigned_parameter_wins_over_its_master_copy(isa):
    param = torch.randn(40, dtype=torch.bfloat16)
    optimizer = costep.optim.SGD([param], lr=0.5, master_weights=True)
    optimizer.apply_gradients([torch.randn_like(param)])
    param.copy_(torch.arange(10, 50))
    optimizer.apply_gradients([torch.ones_like(param)])
    assert_same(param.float(), torch.arange(10, 50) - 0.5)


def test_loading_copies_and_keeps_what_the_state_does_not_name():
    ours, theirs = pair()
    ADAMW.train(theirs)
    ours.param_groups[0]["max_grad_norm"] = 2.0
    saved = theirs.state_dict()
    saved["state"][0] = {**saved["state"][0], "step": 3, "note": "mine"}
    del saved["param_groups"][0]["maximize"]
    before = snapshot(theirs)
    ours.load_state_dict(saved)
    ADAMW.train(ours)
    assert_same(snapshot(theirs), before)
    assert first_state(ours)["step"] == 6
    assert first_state(ours)["note"] == "mine"
    assert ours.param_groups[0]["max_grad_norm"] == 2.0


@pytest.mark.parametrize(
    ("other", "cause"),
    [("SGD", "lacks 'betas'"), ("Adamax", "lacks 'exp_avg_sq'")],
)
def test_the_state_of_another_rule_is_refused(other, cause):
    source = BY_NAME[other].theirs(random_params())
    BY_NAME[other].train(source)
    with pytest.raises(ValueError, match=cause):
        ADAMW.ours(random_params()).load_state_dict(source.state_dict())


def test_closures_hooks_and_zero_grad():
    param = torch.tensor([1.0, 2.0], requires_grad=True)
    optimizer = costep.optim.SGD([("weight", param)], lr=0.25)
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(param.tolist()))
    optimizer.register_step_post_hook(lambda *_: seen.append(param.tolist()))

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 5
    assert seen == [[1, 2], [0.5, 1]]
    optimizer.zero_grad(set_to_none=False)
    assert param.grad.tolist() == [0, 0]
    optimizer.zero_grad()
    assert param.grad is None


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("master", [False, True])
def test_grad_scaler_skips_an_overflow_in_the_first_step(master, unscale):
    half = (
        torch.bfloat16 if unscale else torch.float16
    )  # unscale_ refuses float16
    params = random_params(half if master else torch.float32)
    ours = ADAMW.ours(params, master_weights=master)
    theirs = ADAMW.theirs(clones_of(params, torch.float32))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    before = snapshot(ours)
    for step in range(4):
        grads = ADAMW.gradients(params)
        if step == 0:
            grads[1][3] = float("inf")
        ours.zero_grad()
        loss = sum((p * g).sum() for p, g in zip(params, grads, strict=True))
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        if step == 0:
            assert_same(snapshot(ours), before)
        else:
            set_grads(params_of(theirs), grads)
            theirs.step()
    assert scaler.get_scale() == 512
    for param, twin in zip(params, params_of(theirs), strict=True):
        state = dict(ours.state[param])
        assert_close(state.pop("master_weight", param), twin)
        assert_close(state, theirs.state[twin])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group")
def test_bad_arguments_are_refused_by_name():
    params = random_params()
    for options, cause in [
        ({"capturable": True}, "capturable=True"),
        ({"betas": (0.9, 1.0)}, "betas must lie in"),
        ({"betas": 0.9}, "betas must be a pair"),
        ({"max_grad_norm": 0}, "max_grad_norm must be above 0"),
    ]:
        with pytest.raises(ValueError, match=cause):
            costep.optim.Adam(params, **options)
    with pytest.raises(ValueError, match="duplicate"):
        costep.optim.Adam([params[0], params[0]])
    with pytest.raises(ValueError, match="non-leaf"):
        costep.optim.Adam([params[0] * 2])
    shared = torch.ones(1).expand(3)
    with pytest.raises(RuntimeError, match="share memory"):
        costep.optim.Adam([shared]).apply_gradients([torch.ones(3)])
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        costep.optim.Adam([freed]).apply_gradients([torch.ones(3)])
    whole = torch.arange(3)
    with pytest.raises(RuntimeError, match="is Long"):
        costep.optim.Adam([whole]).apply_gradients([whole])
    optimizer = costep.optim.Adam(params[:1], foreach=True, fused=True)
    with pytest.raises(ValueError, match="eps must"):
        optimizer.add_param_group({"params": params[1:], "eps": -1})
    assert len(optimizer.param_groups) == 1


def test_a_step_allocates_nothing():
    optimizer = ADAMW.ours(random_params(), max_grad_norm=1.0)
    ADAMW.train(optimizer)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert {event.cpu_memory_usage for event in profile.events()} == {0}


def test_threads_share_one_optimizer():
    param = torch.zeros(1000)
    optimizer = costep.optim.SGD([param], lr=1)

    def work():
        for _ in range(200):
            optimizer.apply_gradients([torch.ones(1000)])

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(param, torch.full((1000,), -600.0))


def test_other_threads_run_during_a_step():
    param = torch.zeros(1_000_000)
    optimizer = costep.optim.SGD([param])
    optimizer.apply_gradients([param])
    start, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(start.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so only a release can hand over the GIL
    try:
        thread.start()
        start.set()
        for _ in range(10_000):
            if not ran:
                optimizer.apply_gradients([param])
        assert ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_a_parameter_past_two_gibibytes():
    param = torch.ones(2**29 + 3)
    param[-1] = 5
    optimizer = costep.optim.SGD([param], lr=0.5, max_grad_norm=1e6)
    optimizer.apply_gradients([param])
    assert optimizer.grad_norm == pytest.approx((2**29 + 27) ** 0.5, rel=1e-12)
    assert [x.item() for x in param[:-1].aminmax()] == [0.5, 0.5]
    assert param[-1] == 2.5


def test_a_wrapper_subclass_is_updated_through_its_own_operations():
    from torch.testing._internal.two_tensor import TwoTensor

    plain = [torch.randn(4, 3), torch.randn(4, 3)]
    both = TwoTensor(*copy.deepcopy(plain))
    ours, theirs = ADAMW.ours([both]), ADAMW.theirs(plain)
    for _ in range(3):
        grads = ADAMW.gradients(plain)
        ours.apply_gradients([TwoTensor(*grads)])
        set_grads(plain, grads)
        theirs.step()
    assert_close([both.a, both.b], plain)


def test_as_functional_optim(rule):
    params = random_params()
    theirs = rule.theirs(clones_of(params))
    ours = costep.optim.as_functional_optim(type(theirs), **rule.options)
    assert type(ours) is getattr(costep.optim, rule.name)
    for _ in range(2):
        rule.train(theirs, steps=1)
        for param, twin in zip(params, params_of(theirs), strict=True):
            ours.step_param(param, twin.grad)
    assert_close(params, params_of(theirs))


def test_a_class_without_a_twin_is_refused():
    with pytest.raises(ValueError, match=r"no rule for .*LBFGS"):
        costep.optim.as_functional_optim(torch.optim.LBFGS)

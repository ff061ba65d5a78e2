"""Muon against its iteration in float64, and against torch.optim's."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import costep
from costep.optim import AdamW, Muon, muon_groups
from tests.optim.rules import Rule, assert_same, clones_of, params_of, snapshot

MUON = Rule("Muon", {"lr": 0.1})
ONE_STEP = {"lr": 1, "weight_decay": 0, "momentum": 0}


def iterated(matrix, steps=5):
    """What the iteration does to each singular value."""
    left, values, right = torch.linalg.svd(matrix.double().cpu(), False)
    values /= values.norm()
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def direction(kind, grad, **options):
    param = torch.zeros_like(grad)
    param.grad = grad.clone()
    kind([param], **ONE_STEP, **options).step()
    return -param.cpu() / max(1, grad.shape[0] / grad.shape[1]) ** 0.5


def conditioned(shape, spectrum):
    left, values, right = torch.linalg.svd(
        torch.randn(shape, device="cpu"), False
    )
    place = torch.linspace(0, 1, len(values), device="cpu")
    values = {
        "flat": values,
        "power law": 1 / (1 + len(values) * place),
        "steep": 1e-3**place,
        "very steep": 1e-8**place,
        "rank 3": (place * len(values) < 3).float(),
        "one spike": torch.where(place == 0, 1, 2e-3),
    }[spectrum]
    return left * values @ right


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(48, 48), (24, 200), (400, 260), (1, 9)])
@pytest.mark.parametrize(
    "spectrum",
    ["flat", "power law", "steep", "very steep", "rank 3", "one spike"],
)
def test_it_is_about_as_near_to_float64_as_torch(precision, shape, spectrum):
    grad = conditioned(shape, spectrum)
    exact = iterated(grad)
    ours = (direction(Muon, grad, ns_precision=precision) - exact).norm()
    theirs = (direction(torch.optim.Muon, grad) - exact).norm()
    # With one singular value, the distance is that of a few roundings.
    slack = 0.03 if min(shape) == 1 else 0
    assert ours <= (1.5 if precision == "bfloat16" else 0.5) * theirs + slack


@pytest.mark.parametrize("steps", [0, 1, 4, 12])
@pytest.mark.parametrize("shape", [(7, 7), (5, 40), (700, 300)])
def test_float64_is_exact_for_any_number_of_steps(shape, steps):
    grad = conditioned(shape, "steep").double()
    actual = direction(Muon, grad, ns_steps=steps)
    assert_close(actual, iterated(grad, steps), rtol=0, atol=1e-7)


def test_it_has_the_signature_of_torch():
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(k).parameters.values()
        ]
        for k in (Muon, torch.optim.Muon)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.usefixtures("device")
def test_state_moves_to_torch_and_back():
    params = [torch.randn(6, 20), torch.randn(20, 6).t(), torch.randn(8, 3)]
    unbroken, current = MUON.ours(params), MUON.theirs(clones_of(params))
    for make in (MUON.ours, MUON.theirs, MUON.ours):
        MUON.train(unbroken, current)
        successor = make(clones_of(params_of(current)), lr=7)
        successor.load_state_dict(copy.deepcopy(current.state_dict()))
        current = successor
    assert_close(snapshot(current)[1], snapshot(unbroken)[1])
    assert_close(params_of(current), params, rtol=0, atol=0.03)


def test_the_momentum_of_bfloat16_weights_is_not_normalised():
    param = torch.zeros(3, 4, dtype=torch.bfloat16)
    param.grad = torch.full_like(param, 64)
    optimizer = Muon([param], momentum=0.5, nesterov=False)
    optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].unique().tolist() == [32]


@pytest.mark.parametrize("shape", [(5, 3), (16, 16), (32, 96), (128, 300)])
def test_company_does_not_change_a_bit(shape):
    params = [torch.randn(shape) for _ in range(5)]
    parts = [MUON.ours(clones_of(part)) for part in (params[:1], params[1:])]
    together = MUON.ours(params)
    grads = MUON.gradients(params)
    together.apply_gradients(grads)
    parts[0].apply_gradients(grads[:1])
    parts[1].apply_gradients(grads[1:])
    assert_same(params, params_of(parts[0]) + params_of(parts[1]))


@pytest.mark.parametrize("normuon", [False, True])
@pytest.mark.parametrize("reshape", ["flatten", "stack"])
def test_more_dimensions_are_taken_as_matrices(reshape, normuon):
    whole = (
        torch.randn(4, 3, 5, 2).double().to(memory_format=torch.channels_last)
    )

    def matrices(x):
        return [x.flatten(1)] if reshape == "flatten" else list(x.flatten(0, 1))

    ours = MUON.ours([whole], reshape=reshape, normuon=normuon)
    apart = MUON.ours(clones_of(matrices(whole)), normuon=normuon)
    for _ in range(3):
        grad = torch.randn_like(whole)
        ours.apply_gradients([grad])
        apart.apply_gradients(matrices(grad))
    assert_close(matrices(whole), params_of(apart))


@pytest.mark.usefixtures("device")
def test_normuon_follows_its_paper():
    param = torch.zeros(30, 8, dtype=torch.float64)
    optimizer = Muon([param], **ONE_STEP, normuon=True, normuon_beta=0.8)
    expected, variance = 0, 0
    for _ in range(3):
        grad = torch.randn_like(param) * torch.arange(1, 31)[:, None]
        optimizer.apply_gradients([grad])
        step = iterated(grad)
        variance = 0.8 * variance + 0.2 * step.square().mean(1, keepdim=True)
        even = step / variance.sqrt()
        expected -= even / even.norm() * step.norm() * (30 / 8) ** 0.5
    assert_close(param.cpu(), expected)


def test_zeros_and_nan_stay_in_their_own_matrix():
    params = [torch.ones(4, 9) for _ in range(3)] + [torch.ones(0, 3)]
    grads = [
        torch.zeros(4, 9),
        torch.full((4, 9), torch.nan),
        torch.randn(4, 9),
    ]
    optimizer = Muon(params, weight_decay=0, normuon=True)
    with torch.autocast("cpu"):
        optimizer.apply_gradients([*grads, torch.ones(0, 3)])
    assert params[0].eq(1).all()
    assert params[1].isnan().all()
    assert params[2].isfinite().all()


def model():
    return nn.ModuleDict(
        {
            "table": nn.Embedding(9, 4),
            "conv": nn.Conv1d(4, 4, 3),
            "hidden": nn.Linear(4, 6),
            "experts": nn.ParameterList([torch.randn(2, 6, 6)]),
            "head": nn.Linear(6, 9),
        }
    ).double()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (lambda net: {}, [["hidden.weight"]]),
        (lambda net: {"exclude": net["hidden"].weight}, [["head.weight"]]),
        (
            lambda net: {"filters": True, "experts": True},
            [["hidden.weight"], ["conv.weight"], ["experts.0"]],
        ),
    ],
)
def test_a_model_is_split_in_the_usual_way(options, expected):
    net = model()
    names = {param: name for name, param in net.named_parameters()}
    optimizer = Muon(muon_groups(net, **options(net)))
    *hidden, rest = optimizer.param_groups
    assert [[names[p] for p in group["params"]] for group in hidden] == expected
    assert rest["rule"] == "AdamW"
    assert len(params_of(optimizer)) == len(names)


def test_one_optimizer_holds_both_rules_and_clips_them_together():
    net = model()
    twin = copy.deepcopy(net)
    options = {"lr": 0.01, "weight_decay": 0.2}
    both = Muon(muon_groups(net, betas=(0.8, 0.9)), max_grad_norm=2, **options)
    hidden, rest = (group["params"] for group in muon_groups(twin))
    apart = [
        Muon(hidden, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(rest, betas=(0.8, 0.9), **options),
    ]
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 1) for o in (both, *apart)]
    for step in range(3):
        for a, b in zip(net.parameters(), twin.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        nn.utils.clip_grad_norm_(twin.parameters(), 2)
        for each in (both, *apart, *schedulers):
            each.step()
        if step == 1:
            both.load_state_dict(copy.deepcopy(both).state_dict())
    assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ({"params": [torch.ones(3)]}, r"shape \[3\].*AdamW"),
        ({"params": [torch.ones(3, 2, 2)]}, "unless reshape"),
        ({"ns_steps": 2.5}, "ns_steps must be a whole number"),
        ({"ns_steps": 100}, "ns_steps must lie"),
        ({"ns_coefficients": (1, 2)}, "must be three numbers"),
        ({"reshape": "experts"}, "one of none, flatten, stack"),
        ({"rule": "adamw"}, "rule must be one of .*AdamW"),
    ],
)
def test_bad_groups_are_named(group, cause):
    with pytest.raises(costep.UsageError, match=cause):
        Muon([{"params": [torch.ones(2, 2)]} | group])


def test_a_state_of_other_rules_is_refused():
    param = torch.ones(2, 2)
    saved = Muon([{"params": [param], "rule": "AdamW"}]).state_dict()
    with pytest.raises(costep.UsageError, match="has the rule AdamW"):
        Muon([param]).load_state_dict(saved)
    with pytest.raises(costep.UsageError, match="lacks 'betas'"):
        AdamW([param]).load_state_dict(Muon([param]).state_dict())

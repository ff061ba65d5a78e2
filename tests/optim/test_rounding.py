"""State in fewer bits, and stochastic rounding."""

import copy

import pytest
import torch
from torch.testing import assert_close

import costep
from costep import _optim
from costep.optim import SGD, AdamW
from tests.optim.rules import (
    BY_NAME,
    Rule,
    assert_same,
    clones_of,
    params_of,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("device")

COMPACT = [
    *(BY_NAME[name] for name in ("SGD", "Adam", "AdamW")),
    Rule("Muon", {}),
]
HALVES = [torch.bfloat16, torch.float16]


def some_params(dtype=torch.float32):
    """They end inside a block, span tiles, are transposed, or are empty."""
    shapes = [(3, 5), (16, 16), (61, 77), (0, 4)]
    params = [torch.randn(shape).to(dtype) for shape in shapes]
    return [*params, torch.randn(30, 20).to(dtype).t()]


def as_float32(optimizer):
    """Its state, as an optimizer without `state_dtype` loads it."""
    plain = type(optimizer)(clones_of(params_of(optimizer), torch.float32))
    plain.load_state_dict(optimizer.state_dict())
    return plain.state_dict()["state"]


def distance(actual, expected):
    a, b = (torch.cat([x.flatten() for x in xs]) for xs in (actual, expected))
    return ((a.double() - b.double()).norm() / b.double().norm()).item()


@pytest.mark.parametrize("rule", COMPACT, ids=str)
@pytest.mark.parametrize(
    ("state_dtype", "bound"), [(torch.int8, 0.03), (torch.bfloat16, 0.01)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_trains_nearly_as_float32_does(rule, state_dtype, bound, dtype):
    start = some_params(dtype)
    ours = rule.ours(clones_of(start), state_dtype=state_dtype)
    exact = rule.ours(clones_of(start))
    rule.train(ours, exact, steps=20)
    moves = (
        [p - first for p, first in zip(params_of(each), start, strict=True)]
        for each in (ours, exact)
    )
    assert 0 < distance(*moves) < bound
    for state in ours.state.values():
        assert {x.dtype for x in state.values() if x.dim()} == {state_dtype}


def test_adamw_in_8_bits_holds_under_2_1_bytes_a_parameter():
    params = [torch.zeros(500, 501), torch.zeros(500)]
    optimizer = AdamW(params, state_dtype=torch.int8)
    optimizer.apply_gradients(params)
    tensors = [x for state in optimizer.state.values() for x in state.values()]
    assert sum(x.nbytes for x in tensors) < 2.04 * 500 * 502


@pytest.mark.parametrize("state_dtype", [torch.int8, torch.bfloat16])
def test_a_slow_second_moment_decays_beside_one_that_stays(state_dtype):
    param, grad = torch.zeros(1024), torch.ones(1024)
    optimizer = AdamW([param], state_dtype=state_dtype)
    grad[0] = 0
    optimizer.apply_gradients([30 * grad])
    for _ in range(300):
        optimizer.apply_gradients([(torch.arange(1024) % 256 == 0).float()])
    squares = as_float32(optimizer)[0]["exp_avg_sq"].view(4, 256)[:, 1:]
    assert squares.mean().item() == pytest.approx(0.9 * 0.999**300, rel=0.02)


def test_odd_gradients_harm_no_neighbour(isa):
    grad = torch.randn(700)
    grad[256:512] = 0
    grad[[3, 9, 600, 601]] = torch.tensor([torch.nan, 0, -torch.inf, 1e30])
    grad[100], grad[101] = 1e3, 1e-30
    ours, exact = (
        AdamW([torch.zeros(700)], state_dtype=each)
        for each in (torch.int8, None)
    )
    for each in (ours, exact):
        for _ in range(3):
            each.apply_gradients([grad])
    (actual,), (expected,) = params_of(ours), params_of(exact)
    assert_same(actual.isnan(), expected.isnan())
    assert_same(actual[256:512], expected[256:512])
    assert actual[9] == 0
    assert actual.nan_to_num().abs().max() < 0.02
    assert distance([actual[10:100]], [expected[10:100]]) < 0.2
    assert as_float32(ours)[0]["exp_avg"][3].isnan()


@pytest.mark.parametrize("ratio", [1e-2, 1e-3, 1e-4, 1e-6])
@pytest.mark.parametrize("is_steady", [False, True])
def test_small_elements_beside_an_outlier_take_no_wild_steps(ratio, is_steady):
    ours, exact = (
        AdamW([torch.zeros(2048)], 1, weight_decay=0, state_dtype=each)
        for each in (torch.int8, None)
    )
    (weights,), (expected,) = params_of(ours), params_of(exact)
    for _ in range(150):
        grad = torch.randn(2048) * ratio
        grad[::256] = 1 if is_steady else torch.randn(8)
        before = weights.clone()
        ours.apply_gradients([grad])
        exact.apply_gradients([grad])
        assert (weights - before).abs().max() < 6
    spreads = [x.view(8, 256)[:, 1:].std() for x in (weights, expected)]
    assert spreads[0] < 2 * spreads[1]


def test_master_weights_give_adafactor_the_epsilon_of_float32():
    half, full = torch.ones(4, 4).bfloat16(), torch.ones(4, 4)
    for param in (half, full):
        optimizer = costep.optim.Adafactor([param], master_weights=True)
        optimizer.apply_gradients([torch.full_like(param, 2**-13)])
    assert_same(half, full.bfloat16())


@pytest.mark.parametrize("rule", COMPACT, ids=str)
def test_state_converts_on_loading(rule):
    wide = rule.ours(some_params())
    rule.train(wide)
    narrow = rule.ours(params_of(wide), state_dtype=torch.int8)
    narrow.load_state_dict(wide.state_dict())
    assert narrow.param_groups[0]["state_dtype"] == torch.int8
    back, original = as_float32(narrow), wide.state_dict()["state"]
    for name in original[0]:
        both = ([each[i][name] for i in original] for each in (back, original))
        assert distance(*both) < 0.01
    wide.load_state_dict(narrow.state_dict())
    assert "state_dtype" not in wide.param_groups[0]
    narrow.load_state_dict(wide.state_dict())
    assert_same(as_float32(narrow), back)


CASES = [
    (torch.float32, {"state_dtype": torch.int8}),
    (torch.float32, {"state_dtype": torch.bfloat16}),
    (torch.bfloat16, {"state_dtype": torch.int8, "master_weights": True}),
    (torch.bfloat16, {"stochastic_rounding": True}),
    (
        torch.float16,
        {"stochastic_rounding": True, "state_dtype": torch.float32},
    ),
]


@pytest.mark.parametrize("rule", COMPACT, ids=str)
@pytest.mark.parametrize(("dtype", "options"), CASES)
def test_a_resume_in_another_layout_is_exact(rule, dtype, options):
    unbroken = rule.ours(some_params(dtype), **options)
    rule.train(unbroken)
    params = [p.contiguous().clone() for p in params_of(unbroken)]
    resumed = rule.ours(params, state_dtype=options.get("state_dtype"))
    resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    rule.train(unbroken, resumed)
    assert_same(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize(("dtype", "options"), CASES)
def test_every_kernel_has_the_same_bits(monkeypatch, device, dtype, options):
    rule = BY_NAME["Adam"]
    with torch.device("cpu"):
        start = [*some_params(dtype), torch.randn(70_001).to(dtype)]
        grads = rule.gradients(start)
        grads[2][0, :3] = torch.tensor([torch.nan, torch.inf, 0])

    def run(isa, threads, where):
        monkeypatch.setenv("COSTEP_ISA", isa)
        torch.set_num_threads(threads)
        optimizer = rule.ours(
            [p.to(where, copy=True) for p in start[:4] + start[5:]], **options
        )
        for _ in range(3):
            optimizer.apply_gradients(
                [g.to(where) for g in grads[:4] + grads[5:]]
            )
        return snapshot(optimizer)

    threads = torch.get_num_threads()
    try:
        expected = run("portable", 1, "cpu")
        for isa in _optim.instruction_sets():
            assert_close(
                run(isa, 2, device),
                expected,
                rtol=0,
                atol=0,
                equal_nan=True,
                check_device=False,
            )
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(("dtype", "options"), CASES)
def test_aten_rounds_as_the_kernels_do(monkeypatch, dtype, options):
    """With these options the arithmetic is exact, and only storing rounds."""
    start = some_params(dtype)
    grads = [torch.randn_like(p) for p in start]
    results = []
    for isa in ("portable", "aten"):
        monkeypatch.setenv("COSTEP_ISA", isa)
        optimizer = SGD(clones_of(start), 0.25, momentum=0.5, **options)
        for _ in range(3):
            optimizer.apply_gradients(grads)
        results.append(snapshot(optimizer))
    assert_same(*results)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("start", [1.0, -300.0, 2**-20])
def test_small_updates_add_up_on_average(isa, dtype, start):
    weights = torch.full((8192,), start, dtype=dtype)
    other = weights.clone()
    spacing = abs(
        weights[0].cpu().nextafter(weights.new_zeros((), device="cpu")) - start
    )
    rate = spacing.item() / 50
    optimizer = SGD([weights, other], rate, stochastic_rounding=True)
    for _ in range(100):
        optimizer.apply_gradients(
            [torch.ones_like(weights).mul(start).sign()] * 2
        )
    moves = [
        (start - w.double()).abs() / spacing.item() for w in (weights, other)
    ]
    # Each is a sum of 100 independent draws, of probability 1/50.
    assert moves[0].mean().item() == pytest.approx(2, abs=0.06)
    assert moves[0].var().item() == pytest.approx(1.96, abs=0.15)
    for a, b in (moves, (moves[0][1:], moves[0][:-1])):
        assert abs(torch.corrcoef(torch.stack([a, b]).cpu())[0, 1]) < 0.05


@pytest.mark.parametrize("dtype", HALVES)
def test_what_needs_no_rounding_is_kept(isa, dtype):
    weights = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    expected = weights.clone()
    optimizer = SGD([weights], stochastic_rounding=True)
    optimizer.apply_gradients([torch.zeros_like(weights)])
    assert_close(weights, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (AdamW, {"state_dtype": torch.float16}, "float32, bfloat16 or int8"),
        (AdamW, {"state_dtype": "int8"}, "must be a dtype"),
        (costep.optim.Rprop, {"state_dtype": torch.int8}, "does not support"),
    ],
)
def test_bad_options_are_named(kind, options, cause):
    with pytest.raises(costep.UsageError, match=cause):
        kind([{"params": [torch.ones(2)], **options}])


def test_codes_of_another_parameter_are_refused():
    source = AdamW([torch.ones(5)], state_dtype=torch.int8)
    source.apply_gradients([torch.ones(5)])
    for state_dtype in (None, torch.int8):
        target = AdamW([torch.ones(9)], state_dtype=state_dtype)
        with pytest.raises(costep.UsageError, match="needs 13 bytes"):
            target.load_state_dict(source.state_dict())


def test_pytorch_does_not_take_codes_for_numbers():
    param = torch.nn.Parameter(torch.arange(600.0).sin())
    param.grad = param.detach().cos()
    ours = costep.optim.AdamW([param], fused=True, state_dtype=torch.int8)
    ours.step()
    theirs = torch.optim.AdamW([param], fused=True)
    theirs.load_state_dict(ours.state_dict())
    with pytest.raises(RuntimeError, match="must match"):
        theirs.step()
    assert param.isfinite().all()

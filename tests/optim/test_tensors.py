"""Parameters and gradients that are out of the ordinary."""

import pytest
import torch
from torch.testing import assert_close

import costep
from costep.optim import SGD, AdamW, ZeroRedundancyOptimizer


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("call", ["step", "apply_gradients"])
@pytest.mark.parametrize(
    ("own", "given"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float64),
        (torch.float64, torch.float16),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.bfloat16),
    ],
)
def test_a_gradient_has_its_own_dtype(own, given, call):
    param = torch.randn(37, 5).to(own).requires_grad_()
    param.grad_dtype = given
    exact = param.detach().to(torch.promote_types(own, torch.float32)).clone()
    options = {"lr": 0.5, "momentum": 0.5}
    optimizer = SGD([param], **options, master_weights=True, max_grad_norm=9)
    reference = torch.optim.SGD([exact], **options)
    for _ in range(3):
        param.grad = torch.randn(37, 5).to(given)
        exact.grad = param.grad.to(exact.dtype).clone()
        torch.nn.utils.clip_grad_norm_(exact, 9)
        reference.step()
        if call == "step":
            optimizer.step()
        else:
            optimizer.apply_gradients([param.grad])
    weights = optimizer.state[param].get("master_weight", param)
    assert_close(weights, exact, rtol=1e-5, atol=1e-5)
    assert torch.equal(param, weights.to(own))


def test_zero_takes_a_gradient_of_another_dtype():
    def work(rank):
        param = torch.arange(9999.0).sin().requires_grad_()
        param.grad_dtype = torch.bfloat16
        param.grad = torch.arange(9999.0).cos().bfloat16()
        expected = param.detach() - 0.5 * param.grad.float()
        ZeroRedundancyOptimizer([param], SGD, lr=0.5).step()
        assert_close(param, expected)

    costep.spawn(work, 2, threads=True)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("shift", [0, 1001])
def test_parameters_that_share_memory_lose_no_update(shift):
    size = 1 << 19
    start, grads = torch.randn(size + shift), torch.randn(2, size)

    def train(make):
        memory = start.clone()
        params = [memory[:size], memory[shift:].clone()]
        optimizer = make(params, lr=0.1, weight_decay=0.5)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
        params[1].data = memory[shift:]
        for _ in range(10):
            optimizer.step()
        return memory

    assert_close(train(AdamW), train(torch.optim.AdamW))

"""The inputs and errors that PyTorch lists for its own optimizers."""

import importlib
import sys
import unittest

import pytest
import torch
from torch.testing import assert_close

import costep.optim
from tests.optim.rules import Rule, clones_of, params_of, set_grads, snapshot

# PyTorch's test helpers want this package only for its TestCase.
sys.modules.setdefault("expecttest", unittest)
optim_db = importlib.import_module(
    "torch.testing._internal.common_optimizers"
).optim_db

TABLE = [each for each in optim_db if each.optim_cls is not torch.optim.LBFGS]
DIFFERENTIABLE = [e for e in TABLE if "differentiable" in e.supported_impls]


def name_of(info):
    return info.optim_cls.__name__


def test_every_class_is_there():
    for info in optim_db:
        assert hasattr(costep.optim, name_of(info))
    assert costep.optim.LBFGS is torch.optim.LBFGS


@pytest.mark.parametrize("info", TABLE, ids=name_of)
def test_each_input_gives_the_result_of_torch(info):
    # PyTorch's Muon iterates in bfloat16.
    tolerance = 0.05 if name_of(info) == "Muon" else 1e-6
    for case in info.optim_inputs_func(device="cpu"):
        if case.kwargs.get("capturable"):
            continue
        rule = Rule(name_of(info), case.kwargs)
        start = [torch.randn(s).double() for s in ((6, 9), (11, 4))]
        ours, theirs = (
            rule.ours(clones_of(start)),
            rule.theirs(clones_of(start)),
        )
        rule.train(ours, theirs, steps=7)
        for a, b, first in zip(
            *map(params_of, (ours, theirs)), start, strict=True
        ):
            assert (a - b).norm() <= tolerance * (b - first).norm(), case.desc
        assert_close(snapshot(ours)[1], snapshot(theirs)[1])


def is_documented_as_taken(name, case):
    options = case.kwargs
    numbers = [options.get("lr"), *options.get("betas", ())]
    if name == "SparseAdam":
        return any(getattr(p, "is_complex", bool)() for p in case.params or ())
    # PyTorch 2.14, which the manual follows, takes these; later ones do not.
    if (
        (
            name == "ASGD"
            and min(options.get("lambd", 0), options.get("alpha", 0)) < 0
        )
        or (name == "RMSprop" and options.get("alpha", 0) > 1)
        or (name == "SGD" and abs(options.get("dampening", 0) - 0.5) > 0.5)
    ):
        return True
    return any(torch.is_tensor(x) and x.numel() == 1 for x in numbers)


@pytest.mark.parametrize("info", TABLE, ids=name_of)
def test_each_error_is_raised(info):
    name = name_of(info)
    for error in info.optim_error_inputs_func(
        device="cpu", dtype=torch.float32
    ):
        case = error.optimizer_error_input

        def use(case=case):
            params = [torch.ones(2, 2)] if case.params is None else case.params
            getattr(costep.optim, name)(params, **case.kwargs).step()

        if is_documented_as_taken(name, case):
            use()
        elif error.error_type is UserWarning:  # of a duplicate, which we refuse
            with pytest.warns(UserWarning), pytest.raises(ValueError):
                use()
        elif error.error_type is FutureWarning:
            with pytest.warns(FutureWarning, match=error.error_regex):
                getattr(costep.optim, name)(case.params)
        else:
            with pytest.raises(error.error_type):
                use()


@pytest.mark.parametrize("info", DIFFERENTIABLE, ids=name_of)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_differentiable_step_has_true_derivatives(info, dtype):
    for case in list(info.optim_inputs_func(device="cpu"))[-2:]:
        rule = Rule(name_of(info), case.kwargs)
        start = torch.randn(3, dtype=dtype, requires_grad=True)
        grads = torch.randn(3, 3, dtype=dtype, requires_grad=True)

        def run(start, grads, rule=rule):
            param = start.clone()
            optimizer = rule.ours([param], differentiable=True)
            for grad in grads:
                param.grad = grad
                optimizer.step()
            return param

        plain = rule.theirs(clones_of([start]))
        for grad in grads.detach():
            set_grads(params_of(plain), [grad])
            plain.step()
        assert_close(run(start, grads), params_of(plain)[0])
        assert torch.autograd.gradcheck(run, (start, grads)), case.desc


def test_derivatives_reach_a_state_that_is_given():
    def run(param, grad, square):
        param = param.clone()
        param.grad = grad
        optimizer = costep.optim.Adagrad([param], 0.5, differentiable=True)
        optimizer.state[param]["sum"] = square.clone()
        optimizer.step()
        return param, optimizer.state[param]["sum"]

    inputs = torch.rand(3, 4, dtype=torch.float64).add(0.5).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: run(*x), inputs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "is a leaf"),
        ({"lr": torch.ones((), requires_grad=True)}, "no gradient for an opt"),
        ({"max_grad_norm": 1}, "does not go with max_grad_norm"),
    ],
)
def test_what_could_not_be_differentiated_is_refused(options, cause):
    param = torch.ones(2, requires_grad=True)
    param.grad = torch.ones(2)
    with pytest.raises(costep.UsageError, match=cause):
        costep.optim.SGD([param], differentiable=True, **options).step()
    assert param.tolist() == [1, 1]

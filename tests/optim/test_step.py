"""Stepping one parameter, and what PyTorch's tools see of a step."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.testing import assert_close

import costep
from costep.optim import SGD, Adam


def test_step_param_shares_its_state_with_step_and_follows_edits():
    ours = [torch.arange(3.0), torch.arange(4.0)]
    theirs = [param.clone() for param in ours]
    optimizer, reference = Adam(ours), torch.optim.Adam(theirs)
    for step in range(4):
        for param, twin in zip(ours, theirs, strict=True):
            param.grad = twin.grad = (twin + step).sin()
            if step != 2:
                optimizer.step_param(param, param.grad)
        if step == 2:
            optimizer.step()
        reference.step()
        for each in (optimizer, reference):
            group = each.param_groups[0]
            each.add_param_group({"params": group["params"][:0], "lr": step})
            if group["params"]:
                each.param_groups[-1]["params"].append(group["params"].pop(0))
    assert_close(ours, theirs)


def test_a_refused_parameter_does_not_join():
    optimizer = Adam([{"params": []}])
    with pytest.raises(ValueError, match="has shape"):
        optimizer.step_param(torch.ones(2), torch.ones(3))
    assert not optimizer.param_groups[0]["params"]
    assert not optimizer.state


@pytest.mark.parametrize(
    "register",
    [
        SGD.register_step_pre_hook,
        SGD.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_each_kind_of_step_hook_runs_alone(register):
    optimizer, calls = SGD([torch.ones(1)]), []
    with register(optimizer, lambda called, *_: calls.append(called)):
        optimizer.step()
    optimizer.step()
    assert calls == [optimizer]


def test_the_profiler_sees_a_step():
    optimizer = SGD([torch.ones(1)])
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    names = [event.name for event in profile.function_events]
    assert "Optimizer.step#SGD.step" in names


@pytest.mark.parametrize("name", ["SGD", "AdamW", "NAdam", "Rprop"])
def test_pytorchs_state_dict_function_takes_no_step(name):
    model = torch.nn.Linear(3, 2).double()
    model.bias.requires_grad_(False)
    twin = model.weight.detach().clone()
    optimizer = getattr(costep.optim, name)(model.parameters(), lr=0.1)
    reference = getattr(torch.optim, name)([twin], lr=0.1)
    saved = get_optimizer_state_dict(model, optimizer)
    assert list(saved["state"]) == ([] if name == "SGD" else ["weight"])
    for _ in range(2):
        model.weight.grad = twin.grad = twin.sin()
        optimizer.step()
        reference.step()
    assert_close(model.weight, twin)


def test_pytorchs_state_dict_function_takes_no_step_of_zero():
    def work(rank):
        model = torch.nn.ParameterList([torch.arange(99999.0).cos()])
        twin = model[0].detach().clone()
        reference = torch.optim.Adam([twin])
        zero = costep.optim.ZeroRedundancyOptimizer(model.parameters(), Adam)
        state = get_optimizer_state_dict(model, zero)["state"]
        assert state["0"]["exp_avg"].shape == twin.shape
        for _ in range(2):
            model[0].grad = twin.grad = twin.sin()
            zero.step()
            reference.step()
        assert_close(model[0], twin)

    costep.spawn(work, 2, threads=True)

"""Lets wrappers see the steps of optimizers that are not costep's."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import optimizer as torch_optimizer

from costep import _parallel
from costep._torch_private import global_step_hooks

_notifiers: WeakKeyDictionary[Any, _parallel.StepNotifier] = WeakKeyDictionary()


@cache
def install() -> None:
    """Adds the two hooks, for the rest of the process."""
    torch_optimizer.register_optimizer_step_pre_hook(_before_step)
    torch_optimizer.register_optimizer_step_post_hook(_after_step)


def others_look_on() -> bool:
    """Whether there are global hooks besides these."""
    return bool(global_step_hooks() - {_before_step, _after_step})


def _counts(optimizer: Any) -> bool:
    # costep's optimizers tell the wrappers themselves.
    if torch.compiler.is_compiling() or hasattr(optimizer, "_mirror"):
        return False
    # PyTorch creates missing state, perhaps on one rank alone, by a step with
    # zeros for the rates and the gradients.
    groups = optimizer.param_groups
    rates = (group.get("lr") for group in groups)
    if not all(isinstance(rate, float) and rate == 0 for rate in rates):
        return True
    grads = (param.grad for group in groups for param in group["params"])
    return any(grad is not None and grad.any() for grad in grads)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if _counts(optimizer):
        _announce(optimizer)
    if not isinstance(optimizer, torch.optim.LBFGS):
        return None
    params = optimizer.param_groups[0]["params"]
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None or _parallel.wrapper_of(params) is None:
        return None

    # Its line search decides by the loss how many passes follow.
    def agreeing() -> Any:
        loss = closure()
        if (wrapper := _parallel.wrapper_of(params)) is None:
            return loss
        if not torch.is_tensor(loss):
            return wrapper.mean_loss(loss)
        return loss.new_full(loss.shape, wrapper.mean_loss(loss.item()))

    return (optimizer, agreeing), {}


def _announce(optimizer: Any) -> None:
    groups = [group["params"] for group in optimizer.param_groups]
    if optimizer not in _notifiers:
        _notifiers[optimizer] = _parallel.StepNotifier()
    _notifiers[optimizer].before_step(
        sum(map(len, groups)),
        lambda: [p for each in groups for p in each if torch.is_tensor(p)],
    )


def _after_step(optimizer: Any, *_: object) -> None:
    if _counts(optimizer) and optimizer in _notifiers:
        _notifiers[optimizer].after_step()

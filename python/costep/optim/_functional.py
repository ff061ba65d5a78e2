"""Finds costep's twin of a torch.optim class."""

from typing import Any

import torch

from costep._errors import UsageError
from costep.optim._adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from costep.optim._classic import ASGD, SGD, Adadelta, Adagrad, RMSprop, Rprop
from costep.optim._matrix import Adafactor, Muon
from costep.optim._optimizer import Optimizer

# Where PyTorch's functional form has another default than its class.
_FUNCTIONAL_RATES: dict[type, float] = {SGD: 1e-2, Adamax: 1e-3}

_TWINS: dict[type, type[Optimizer]] = {
    getattr(torch.optim, twin.__name__): twin
    for twin in (
        Adadelta,
        Adafactor,
        Adagrad,
        Adam,
        Adamax,
        AdamW,
        ASGD,
        Muon,
        NAdam,
        RAdam,
        RMSprop,
        Rprop,
        SGD,
        SparseAdam,
    )
}


def twin_of(optimizer_class: type) -> type[Optimizer] | None:
    """The costep class that computes what `optimizer_class` does, if any.

    A subclass of a `torch.optim` class has none, since it may change the rule.
    """
    if issubclass(optimizer_class, Optimizer):
        return optimizer_class
    return _TWINS.get(optimizer_class)


def native_twin_of(optimizer_class: type) -> type[Optimizer] | None:
    """Like `twin_of`, without subclasses, which may have changed `step`."""
    twin = twin_of(optimizer_class)
    return twin if twin in _TWINS.values() else None


def require_twin(optimizer_class: type) -> type[Optimizer]:
    """Like `twin_of`, but refuses a class that has no twin."""
    twin = twin_of(optimizer_class)
    if twin is None:
        names = ", ".join(known.__name__ for known in _TWINS)
        raise UsageError(
            f"costep has no rule for {optimizer_class.__module__}."
            f"{optimizer_class.__qualname__}; it has torch.optim's {names}"
        )
    return twin


def as_functional_optim(
    optim_cls: type, *args: Any, **kwargs: Any
) -> Optimizer:
    """The costep twin of a `torch.optim` class, with no parameters yet.

    The other arguments are its options. Parameters join through `step_param`
    or `add_param_group`. As in PyTorch's functional forms, the default rate is
    0.01 for SGD and 0.001 for Adamax.

    >>> optimizer = as_functional_optim(torch.optim.SGD, lr=0.5)
    >>> weight = torch.ones(2)
    >>> optimizer.step_param(weight, torch.tensor([1.0, 2.0]))
    >>> weight.tolist()
    [0.5, 0.0]
    """
    twin = require_twin(optim_cls)
    if twin in _FUNCTIONAL_RATES and not args:
        kwargs.setdefault("lr", _FUNCTIONAL_RATES[twin])
    return twin([{"params": []}], *args, **kwargs)

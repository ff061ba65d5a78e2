"""The table of rules that the laws and the property tests run over."""

import copy
from dataclasses import dataclass

import torch

import costep.optim


@dataclass(frozen=True)
class Rule:
    """A rule's name, and options that turn on all its state."""

    name: str
    options: dict

    def __str__(self):
        return self.name

    def ours(self, params, **options):
        make = getattr(costep.optim, self.name)
        return make(params, **{**self.options, **options})

    def theirs(self, params, **options):
        make = getattr(torch.optim, self.name)
        return make(params, **{**self.options, **options})

    def gradients(self, params, scale=1.0):
        grads = [scale * torch.randn_like(param) for param in params]
        if self.name == "SparseAdam":
            return [grad.to_sparse() for grad in grads]
        return grads

    def train(self, *optimizers, steps=3):
        """Steps the optimizers on the same random gradients."""
        for _ in range(steps):
            grads = self.gradients(params_of(optimizers[0]))
            for optimizer in optimizers:
                set_grads(params_of(optimizer), grads)
                optimizer.step()


RULES = [
    Rule("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.1}),
    Rule("Adam", {"lr": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    Rule("AdamW", {"lr": 0.1, "weight_decay": 0.1}),
    Rule("Adagrad", {"lr": 0.1, "initial_accumulator_value": 0.5}),
    Rule("Adadelta", {"lr": 0.9, "eps": 1e-3}),
    Rule("RMSprop", {"lr": 0.01, "momentum": 0.5, "centered": True}),
    Rule("Rprop", {"lr": 0.1}),
    Rule("Adamax", {"lr": 0.1}),
    Rule("NAdam", {"lr": 0.1}),
    Rule("RAdam", {"lr": 0.1, "betas": (0.9, 0.9)}),
    # On a GPU, foreach works out the rate in float32.
    Rule("ASGD", {"lr": 0.1, "lambd": 0.1, "t0": 1, "foreach": False}),
    Rule("SparseAdam", {"lr": 0.1}),
]
ADAFACTOR = Rule("Adafactor", {"lr": 0.1, "weight_decay": 0.1})
BY_NAME = {rule.name: rule for rule in RULES}


def random_params(dtype=torch.float64):
    shapes = [(5, 7), (19,), (2, 3, 4)]
    return [torch.randn(s, dtype=dtype, requires_grad=True) for s in shapes]


def clones_of(params, dtype=None):
    return [p.detach().to(dtype, copy=True).requires_grad_() for p in params]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def set_grads(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else grad.to(param.dtype, copy=True)


def snapshot(optimizer):
    """A copy of an optimizer's parameters and state."""
    state = copy.deepcopy(optimizer.state_dict()["state"])
    for values in state.values():
        # torch.optim makes some of these on the default device.
        for name in values.keys() & {"step", "mu_product", "eta", "mu"}:
            if torch.is_tensor(values[name]):
                values[name] = values[name].cpu()
    return [clones_of(params_of(optimizer)), state]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

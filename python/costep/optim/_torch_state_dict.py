"""Keeps `torch.distributed.checkpoint` from stepping costep's optimizers.

Its `get_optimizer_state_dict` and `set_optimizer_state_dict` need an optimizer
to have state, and get that by a step on zeros. An optimizer cannot tell such a
step from a real one, and PyTorch offers no hook, so the function that takes it
is wrapped. Other optimizers are passed on to it.
"""

from functools import cache

import torch

from costep._torch_private import replace_state_maker


@cache
def spare_our_optimizers() -> None:
    """From now on, an optimizer's `_create_state` stands in for that step."""

    def initialize(optim: torch.optim.Optimizer) -> None:
        if hasattr(optim, "_create_state"):
            optim._create_state(initialize)
        else:
            by_a_step(optim)

    by_a_step = replace_state_maker(initialize)

"""Makes `get_optimizer_state_dict` and its inverse work with our optimizers.

They need an optimizer to have state, and get that by a step on zeros, which an
optimizer cannot tell from a real one. And when they flatten a state, they bring
back only the keys that the optimizer's groups have, which loses an averager's
state. PyTorch offers no hook for either, so its functions are wrapped. Nothing
changes for other optimizers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from costep import _torch_private as private

IN_GROUP = "local_sgd"
"""The key under which the first group of a state dict has the averager's."""


def spare_our_optimizers() -> None:
    """From now on, an optimizer's `_create_state` stands in for that step."""
    private.wrap(private.MAKE_STATE, _make_state)
    private.wrap(private.FLATTEN_STATE, _flatten)
    private.wrap(private.UNFLATTEN_STATE, _unflatten)


def _make_state(by_a_step: Callable[..., None], optim: Any) -> None:
    if hasattr(optim, "_create_state"):
        optim._create_state(partial(_make_state, by_a_step))
    else:
        by_a_step(optim)


def _flatten(flatten: Callable[..., Any], state: Any) -> Any:
    """PyTorch would repeat the averager's state for each parameter."""
    groups = state["param_groups"]
    if not groups or IN_GROUP not in groups[0]:
        return flatten(state)
    own = {_flat_key(state): groups[0].pop(IN_GROUP)}
    return flatten(state) | own


def _unflatten(
    unflatten: Callable[..., Any],
    optim: torch.optim.Optimizer,
    flat: dict[str, Any],
    info: Any,
) -> Any:
    state = unflatten(optim, flat, info)
    if hasattr(optim, "averager") and _flat_key(state) in flat:
        state["param_groups"][0][IN_GROUP] = flat[_flat_key(state)]
    return state


def _flat_key(state: Any) -> str:
    """It names a parameter, since several optimizers can share a flat state."""
    names = (name for each in state["param_groups"] for name in each["params"])
    return f"param_groups.{next(names, '')}.{IN_GROUP}"

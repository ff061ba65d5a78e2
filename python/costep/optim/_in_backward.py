"""Runs an optimizer inside the backward pass."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from costep import _torch_private
from costep._errors import UsageError
from costep.optim._functional import require_twin
from costep.optim._optimizer import Optimizer, params_of

_applied: weakref.WeakKeyDictionary[Optimizer, None] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class InBackwardHandle:
    """What `apply_optimizer_in_backward` returns.

    Attributes:
        optimizer: For schedulers and state. Its `step()` applies what has
            accumulated so far, and its `zero_grad()` discards that.
    """

    optimizer: Optimizer

    def remove(self) -> None:
        """Stop updating in backward; the optimizer becomes an ordinary one.

        Every rank calls this if the parameters have been wrapped.
        """
        self.optimizer._mirror.leave_backward(self.optimizer)
        _applied.pop(self.optimizer, None)


def apply_optimizer_in_backward(
    optimizer_class: type,
    params: ParamsT,
    optimizer_kwargs: dict[str, Any],
    register_hook: bool = True,
    *,
    accumulation_steps: int = 1,
) -> InBackwardHandle:
    """Update each parameter as its gradient arrives, and free that gradient.

    Call it again for other parameters and another optimizer. The optimizer and
    its parameters stay alive until the handle's `remove()`, whether or not the
    handle is kept.

    A `costep.DistributedDataParallel` that wraps the parameters afterwards
    fuses the optimizer: it then updates from the average, with sharded state.
    PyTorch's wrapper raises, and other wrappers that average are not detected.

    Nothing sees all gradients at once, so the loss must not be scaled, and
    `clip_grad_norm_` cannot clip these. It raises if it finds no other
    gradient. Step hooks run only in `step()`.
    Freeze the model first. If it shares weights, checkpoint activations with
    `use_reentrant=False`. If a pass fails halfway, the parameters that it has
    reached stay updated; call the optimizer's `zero_grad()` before the next.

    glibc may keep freed gradients of under 32 MiB resident. Set
    `MALLOC_MMAP_THRESHOLD_=1048576` to have it return them.

    Args:
        optimizer_class: A class of `costep.optim`, or its `torch.optim` twin.
        params: Parameters or parameter groups.
        optimizer_kwargs: The optimizer's options, except `max_grad_norm`.
        register_hook: If false, backward updates nothing until a
            `costep.DistributedDataParallel` has wrapped the parameters.
        accumulation_steps: How many backward passes that reach these
            parameters make one update.

    >>> import torch
    >>> weight = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> handle = apply_optimizer_in_backward(
    ...     torch.optim.SGD, [weight], {"lr": 0.25}
    ... )
    >>> weight.square().sum().backward()
    >>> weight.tolist(), weight.grad
    ([0.5, 1.0], None)
    >>> handle.remove()
    """
    optimizer = require_twin(optimizer_class)(params, **optimizer_kwargs)
    # A tensor's first register_hook() drops its other hooks, among them the one
    # that follows a change of dtype. So that first call is made here.
    for param in params_of(optimizer):
        if param.requires_grad:
            param.register_hook(lambda _: None).remove()
    optimizer._mirror.enter_backward(
        optimizer, accumulation_steps, bool(register_hook)
    )
    _applied[optimizer] = None
    _torch_private.wrap(_torch_private.CLIP_GRADIENTS, _clip_unless_applied)
    return InBackwardHandle(optimizer)


def _clip_unless_applied(
    clip: Callable[..., None], parameters: Any, *rest: Any, **options: Any
) -> None:
    """Refuses to clip if backward has already applied all the gradients."""
    params = [parameters] if torch.is_tensor(parameters) else list(parameters)
    if all(param.grad is None for param in params):
        clipped = set(map(id, params))
        # Unlike an iteration, keyrefs() lets other thread ranks add theirs.
        for optimizer in filter(None, (ref() for ref in _applied.keyrefs())):
            if not clipped.isdisjoint(map(id, params_of(optimizer))):
                raise UsageError(
                    "clip_grad_norm_ comes too late: backward has applied "
                    "these gradients. To clip, update in step(), or clamp each "
                    "gradient in a hook"
                )
    clip(params, *rest, **options)

"""What `torch.amp.GradScaler` leaves on an optimizer during its step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

_NAMES = ("found_inf", "grad_scale")


def scaling_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The scaler's attributes; none unless a scaler has called this step."""
    own = vars(optimizer)
    return {name: own[name] for name in _NAMES if name in own}


def forget_scaling(optimizer: torch.optim.Optimizer) -> None:
    """Remove them, which the scaler does not do if the step raises."""
    for name in _NAMES:
        vars(optimizer).pop(name, None)


@contextmanager
def handed_on(
    scaling: Mapping[str, Any],
    outer: torch.optim.Optimizer,
    inner: torch.optim.Optimizer,
) -> Iterator[None]:
    """Give `inner` the scaler's attributes while `outer` steps it."""
    vars(inner).update(scaling)
    try:
        yield
    except BaseException:
        forget_scaling(outer)
        raise
    finally:
        forget_scaling(inner)

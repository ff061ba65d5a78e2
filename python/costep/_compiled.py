"""What the wrapper and the optimizers do under torch.compile.

This imports the compiler, which is slow, so it is imported only when needed.
"""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def forward(wrapper: Any, *args: Any) -> Any:
    """Keeps the wrapper out of the graph, and has its module compiled."""
    splitting = _enter(wrapper)
    try:
        return _call(wrapper, *args)
    finally:
        _leave(splitting)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(wrapper: Any) -> Any:
    if any(param.requires_grad for param in wrapper.parameters()):
        wrapper._connected()
    splitting = wrapper._before_forward()
    splitting.__enter__()
    return splitting


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(splitting: Any) -> None:
    splitting.__exit__()


def _call(wrapper: Any, inputs: Any, kwargs: Any) -> Any:
    return wrapper._call_module(inputs, kwargs)


class Countdown:
    """A hook that calls `at_zero` once it has run as often as it was added.

    Compiled autograd traces it, so only that last call breaks the graph.
    """

    def __init__(self, at_zero: Callable[[], None]) -> None:
        self.at_zero = at_zero
        self.left: list[None] = []  # a number would be traced as a symbol

    def added(self) -> "Countdown":
        self.left.append(None)
        return self

    def __call__(self, outputs: object, inputs: object) -> None:
        self.left.pop()
        if not self.left:
            _reach_zero(self)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _reach_zero(countdown: Countdown) -> None:
    countdown.at_zero()

"""The mark of a value that differs between the ranks, for checkpoints."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar, get_args

from costep._errors import UsageError

_T = TypeVar("_T")
_OnResize = Literal["refuse", "mean", "first", "keep"]


@dataclass
class PerRank(Generic[_T]):
    """Says what becomes of a value that differs between the ranks.

    On as many ranks as saved it, each gets its own back, with or without this
    wrapper. On another number, `on_resize` decides:

    - "refuse": the load is refused, even if all ranks saved the same.
    - "mean": the mean of floating-point data, and rank 0's of anything else.
    - "first": rank 0's.
    - "keep": it is not loaded, and stays as it is.

    It can wrap an entry, or a value inside a `state_dict()`. A model's
    parameters follow the optimizer that trains them. A load that replaces what
    an entry wraps, such as a number, puts the new one in `value`.
    """

    value: _T
    on_resize: _OnResize

    def __post_init__(self) -> None:
        if self.on_resize not in get_args(_OnResize):
            raise UsageError(
                f"on_resize must be one of {get_args(_OnResize)}, "
                f"but is {self.on_resize!r}"
            )

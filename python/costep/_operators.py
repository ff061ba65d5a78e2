"""The collectives as operators, which torch.compile can trace.

An operator names its group and its reduction with strings. Its gradient is
written with the same operators, so that backward is traced too.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from costep import _comm
from costep._errors import UsageError
from costep._torch_private import resolve_process_group

REDUCTIONS: dict[str, Any] = {
    name: getattr(ReduceOp, name.upper())
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
}


def _group(name: Any) -> _comm.Group:
    return _comm.Group(resolve_process_group(name))


def _resized(x: Tensor, dim: int, length: int) -> Tensor:
    shape = list(x.shape)
    shape[dim] = length
    return x.new_empty(shape)


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _weighted(grad: Tensor, op: str, size: int) -> Tensor:
    if op not in ("sum", "avg"):
        raise UsageError(f"torch.compile cannot trace the gradient of {op}")
    return grad / size if op == "avg" else grad


@torch.library.custom_op("costep::all_reduce", mutates_args=())
def all_reduce(
    x: Tensor, op: str, replicated: bool, group: str, size: int
) -> Tensor:
    return _comm.all_reduce(x, REDUCTIONS[op], _group(group), replicated)


def _all_reduce_backward(ctx: Any, grad: Tensor) -> Any:
    op, replicated, group, size = ctx.arguments
    total = grad if replicated else all_reduce(grad, "sum", False, group, size)
    return _weighted(total, op, size), None, None, None, None


@torch.library.custom_op("costep::all_gather", mutates_args=())
def all_gather(x: Tensor, dim: int, group: str, size: int) -> Tensor:
    return _comm.all_gather_single(x, dim, _group(group))


def _all_gather_backward(ctx: Any, grad: Tensor) -> Any:
    return reduce_scatter(grad, "sum", *ctx.arguments), None, None, None


@torch.library.custom_op("costep::reduce_scatter", mutates_args=())
def reduce_scatter(
    x: Tensor, op: str, dim: int, group: str, size: int
) -> Tensor:
    return _comm.reduce_scatter_single(x, REDUCTIONS[op], dim, _group(group))


def _reduce_scatter_backward(ctx: Any, grad: Tensor) -> Any:
    op, dim, group, size = ctx.arguments
    whole = all_gather(grad, dim, group, size)
    return _weighted(whole, op, size), None, None, None, None


@torch.library.custom_op("costep::all_to_all", mutates_args=())
def all_to_all(
    x: Tensor, received: list[int], sent: list[int], group: str
) -> Tensor:
    return _comm.all_to_all_single(x, received, sent, _group(group))


def _all_to_all_backward(ctx: Any, grad: Tensor) -> Any:
    received, sent, group = ctx.arguments
    return all_to_all(grad, sent, received, group), None, None, None


all_reduce.register_fake(lambda x, *_: x.new_empty(x.shape))
all_gather.register_fake(
    lambda x, dim, _, size: _resized(x, dim, x.shape[dim] * size)
)
reduce_scatter.register_fake(
    lambda x, op, dim, _, size: _resized(x, dim, x.shape[dim] // size)
)
all_to_all.register_fake(lambda x, received, *_: _resized(x, 0, sum(received)))

for _operator, _backward in (
    (all_reduce, _all_reduce_backward),
    (all_gather, _all_gather_backward),
    (reduce_scatter, _reduce_scatter_backward),
    (all_to_all, _all_to_all_backward),
):
    _operator.register_autograd(_backward, setup_context=_keep_arguments)
    # Other ranks wait for a call even if its result is unused or empty here.
    torch.fx.node.has_side_effect(_operator._opoverload)

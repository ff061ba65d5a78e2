"""Backward passes across workers, as in torch.distributed.autograd."""

from collections.abc import Sequence

import torch

from costep import _rpc
from costep._rpc import is_available
from costep.rpc._worker import current

__all__ = ["backward", "context", "get_gradients", "is_available"]


class context:  # noqa: N801 (PyTorch's name)
    """Inside one, the calls that this thread makes carry gradients.

    It gives the id under which every worker collects the gradients, and leaving
    it frees them everywhere.

    >>> from costep import autograd, rpc
    >>> rpc.init_rpc("alone")
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> with autograd.context() as context_id:
    ...     loss = rpc.rpc_sync("alone", torch.square, args=(x,)).sum()
    ...     autograd.backward(context_id, [loss])
    ...     autograd.get_gradients(context_id)[x]
    tensor([2., 4.])
    >>> rpc.shutdown()
    """

    def __enter__(self) -> int:
        self._context = _rpc.Context(current())
        return self._context.id

    def __exit__(self, *exception: object) -> None:
        self._context.close()


def backward(
    context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False
) -> None:
    """Adds the gradients of the scalars `roots` to the context.

    It does so on every worker that has a leaf of theirs, and leaves `.grad`
    alone. It returns when all are done, and raises if any has failed.
    """
    if isinstance(roots, torch.Tensor):
        raise TypeError("roots must be a list, such as [loss]")
    _rpc.backward(current(), context_id, roots, retain_graph)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradient that the context has collected for each leaf here."""
    return _rpc.gradients(current(), context_id)

"""Pickles that leave tensors and references out, to travel beside them."""

import io
import pickle
from typing import Any

import torch

from costep import _rpc
from costep._errors import UsageError
from costep._torch_private import DispatchKey, dispatch_keys, make_subclass
from costep.rpc._rref import RRef, wrap_reference


# Pickles name these, and the receiver runs them.
def _tensor(index: int) -> torch.Tensor:
    return _rpc.attached_tensor(index)


def _rref(index: int) -> RRef[Any]:
    return wrap_reference(_rpc.attached_reference(index))


def _subclass(index: int, cls: type[torch.Tensor]) -> torch.Tensor:
    tensor = _rpc.attached_tensor(index)
    if tensor.is_leaf:
        return make_subclass(cls, tensor, tensor.requires_grad)
    # It leads back to the sender's graph, and a Parameter must be a leaf.
    if issubclass(cls, torch.nn.Parameter):
        return tensor
    with torch.enable_grad():
        return tensor.as_subclass(cls)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


def _scripted(archive: bytes) -> Any:
    return torch.jit.load(io.BytesIO(archive))


def _pickles_itself(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper of other tensors, or has no data yet."""
    keys = dispatch_keys(tensor)
    return keys.has(DispatchKey.Python) or torch.nn.parameter.is_lazy(tensor)


def _refuse_to_lose_gradient(tensor: torch.Tensor) -> None:
    in_context = _rpc.current_context() is not None
    if in_context and torch.is_grad_enabled() and tensor.requires_grad:
        raise UsageError(
            f"a {type(tensor).__name__} cannot carry its gradient through RPC; "
            "send a plain tensor, or detach it"
        )


class _Pickler(pickle.Pickler):
    tensors: list[torch.Tensor]
    references: list[_rpc.Reference]

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if not issubclass(cls, _SPECIAL):
            return NotImplemented
        if issubclass(cls, torch.Tensor):
            index = len(self.tensors)
            if cls is torch.Tensor:
                reduced: tuple[Any, ...] = _tensor, (index,)
            elif _pickles_itself(obj):
                _refuse_to_lose_gradient(obj)
                return NotImplemented
            else:
                reduced = _subclass, (index, cls)
            self.tensors.append(obj)
            if obj.__dict__:
                return *reduced, obj.__dict__, None, None, _set_attributes
            return reduced
        if issubclass(cls, RRef):
            self.references.append(obj._reference)
            return _rref, (len(self.references) - 1,)
        archive = io.BytesIO()
        torch.jit.save(obj, archive)
        return _scripted, (archive.getvalue(),)


_SPECIAL = (
    torch.Tensor,
    RRef,
    torch.jit.ScriptModule,
    torch.jit.ScriptFunction,
)


def dumps(
    obj: object,
) -> tuple[bytes, list[torch.Tensor], list[_rpc.Reference]]:
    """A pickle of `obj`, and the tensors and references that it numbers."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.tensors, pickler.references = [], []
    pickler.dump(obj)
    return file.getvalue(), pickler.tensors, pickler.references

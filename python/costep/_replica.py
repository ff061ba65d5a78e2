"""Reads a module for the C++ half of DistributedDataParallel."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from costep import _groups, _parallel
from costep._errors import UsageError

CommHook = Callable[[Any, dist.GradBucket], Any]

# PyTorch's own hooks run in C++, where they can be combined with sharding.
_COMPRESSIONS: list[tuple[CommHook, torch.dtype | None]] = [
    (default_hooks.allreduce_hook, None),
    (default_hooks.fp16_compress_hook, torch.float16),
    (default_hooks.bf16_compress_hook, torch.bfloat16),
]


class Replica:
    """The tensors of one module, and the reducer that follows them."""

    def __init__(
        self,
        module: nn.Module,
        group: dist.ProcessGroup,
        options: _parallel.Options,
        starts_buffers: bool,
    ) -> None:
        self._group = group
        self._module = module
        buffers = list(_slots(module, "_buffers"))
        params = _tensors(_slots(module, "_parameters"))
        for name, param in params:
            _check(name, param)
        sparse = [
            each.weight
            for each in module.modules()
            if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse
        ]
        self._structure = _structure_of(module)
        self._known = {id(param): param for _, param in params}
        self.native = _parallel.Replica(
            module,
            params,
            _tensors(buffers) if starts_buffers else [],
            [slot[1:] for slot in buffers],
            sparse,
            _groups.native(group),
            options,
        )
        self.reducer = self.native.reducer
        self.reducer.fused = []

    def before_forward(self) -> None:
        if self._structure.has_changed():
            self._refuse_new_parameters()
            self._structure = _structure_of(self._module)
        self.native.before_forward()

    def _refuse_new_parameters(self) -> None:
        for name, param in _tensors(_slots(self._module, "_parameters")):
            if id(param) in self._known or not isinstance(param, nn.Parameter):
                continue  # a plain tensor is a stand-in, as in functional_call
            if param.requires_grad:
                raise UsageError(
                    f"'{name}' has been replaced or added since the model was "
                    "wrapped, as by load_state_dict(assign=True), so its "
                    "gradient would not be averaged; wrap the model anew, and "
                    "make a new optimizer"
                )

    def register_comm_hook(self, state: Any, hook: CommHook) -> None:
        for known, dtype in _COMPRESSIONS:
            if hook is known and _groups.process_group(state) is self._group:
                if dtype is not None:
                    self.reducer.compress(dtype)
                return

        def start(bucket: dist.GradBucket) -> Callable[[], None]:
            buffer = bucket.buffer()
            future = hook(state, bucket)
            if not isinstance(future, torch._C.Future):
                raise TypeError(
                    "a communication hook must return a torch.futures.Future, "
                    f"but returned a {type(future).__name__}"
                )
            return lambda: _put_result(future.wait(), buffer)

        self.native.set_hook(start)


def _structure_of(module: nn.Module) -> _parallel.Structure:
    dicts = [d for m in module.modules() for d in (m._parameters, m._modules)]
    return _parallel.Structure([d for d in dicts if isinstance(d, dict)])


_Slot = tuple[str, dict[str, Any], str]


def _slots(module: nn.Module, kind: str) -> Iterator[_Slot]:
    """The full name, the dict and the key of each tensor of one kind."""
    # torch.compile's wrapper forwards this attribute, and prefixes the names.
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, each in module.named_modules():
        owner = getattr(each, kind)
        if not isinstance(owner, dict):  # a scripted module has a proxy
            owner = dict(owner.items())
        for key in owner:
            name = f"{prefix}.{key}" if prefix else key
            if ignored.isdisjoint((name, name.removeprefix("_orig_mod."))):
                yield name, owner, key


def _tensors(slots: Iterable[_Slot]) -> list[tuple[str, torch.Tensor]]:
    named = [(name, owner[key]) for name, owner, key in slots]
    return [(name, tensor) for name, tensor in named if tensor is not None]


def _check(name: str, param: torch.Tensor) -> None:
    if isinstance(param, nn.UninitializedParameter):
        raise UsageError(
            f"'{name}' is not initialised yet; run one forward pass before "
            "wrapping the model"
        )
    if hasattr(param, "_in_backward_optimizers"):
        raise UsageError(
            f"PyTorch's _apply_optimizer_in_backward would update '{name}' "
            "before its gradient is averaged; use "
            "costep.optim.apply_optimizer_in_backward"
        )


@torch.no_grad()
def _put_result(result: Any, buffer: torch.Tensor) -> None:
    if isinstance(result, list | tuple) and len(result) == 1:
        result = result[0]
    if not isinstance(result, torch.Tensor) or result.shape != buffer.shape:
        found = getattr(result, "shape", type(result).__name__)
        raise UsageError(
            "the future of a communication hook must hold a tensor of the "
            f"bucket's shape {buffer.shape}, but holds {found}"
        )
    if result is not buffer:
        buffer.copy_(result)

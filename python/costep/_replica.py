"""Reads a module for the C++ half of DistributedDataParallel."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from costep import _groups, _parallel, _torch_private
from costep._errors import UsageError
from costep.optim import _step_hooks

CommHook = Callable[[Any, dist.GradBucket], Any]
_TorchWrapper: Any = nn.parallel.DistributedDataParallel
_Named = list[tuple[str, torch.Tensor]]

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
        self._buffers = _parallel.BufferSlots()
        params, sparse = self._read_module()
        self.native = _parallel.Replica(
            module,
            params,
            _tensors(module, "_buffers") if starts_buffers else [],
            self._buffers,
            sparse,
            _groups.native(group),
            options,
        )
        self.reducer = self.native.reducer
        self.reducer.fused = []
        size = self.reducer.graph_bytes()
        self.splitting = _Splitting(size) if size else nullcontext()
        _step_hooks.install()

    def _read_module(self) -> tuple[_Named, list[torch.Tensor]]:
        """The parameters, and those of them whose gradients are sparse."""
        module = self._module
        params = _tensors(module, "_parameters")
        for name, param in params:
            _check(name, param)
        ignored = _ignored_by(module)
        for name, param in module.named_parameters():
            if name in ignored:
                vars(param)["_ddp_ignored"] = True  # as PyTorch marks them
        self._buffers.follow(list(_dicts(module, "_buffers")), ignored)
        self._structure = _structure_of(module)
        return params, [
            each.weight
            for each in module.modules()
            if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse
        ]

    def before_forward(self) -> None:
        if self._structure.has_changed() or self.reducer.has_unfrozen():
            self._follow_module()
        self._buffers.before_forward()
        self.native.before_forward()

    def _follow_module(self) -> None:
        # A plain tensor is a stand-in for one call, as in functional_call.
        params = _tensors(self._module, "_parameters")
        if all(isinstance(param, nn.Parameter) for _, param in params) or (
            self.reducer.has_unfrozen()
        ):
            self.native.follow_module(*self._read_module())

    def register_comm_hook(self, state: Any, hook: CommHook) -> None:
        for known, dtype in _COMPRESSIONS:
            if hook is known and _groups.process_group(state) is self._group:
                if dtype is not None:
                    self.reducer.compress(dtype)
                return

        def start(bucket: dist.GradBucket) -> Callable[[], None]:
            buffer = bucket.buffer()
            future = hook(state, bucket)
            if not isinstance(future, _torch_private.Future):
                raise TypeError(
                    "a communication hook must return a torch.futures.Future, "
                    f"but returned a {type(future).__name__}"
                )
            return lambda: _put_result(future.wait(), buffer)

        self.native.set_hook(start)


class _Splitting:
    """While this is entered, torch.compile cuts its graphs by their weights.

    It reads the size from what it takes to be PyTorch's running wrapper.
    """

    def __init__(self, size: int) -> None:
        self.bucket_bytes_cap = max(size, _torch_private.FIRST_BUCKET_BYTES)

    def __enter__(self) -> None:
        _TorchWrapper._active_ddp_module = self

    def __exit__(self, *error: object) -> None:
        # What was there before may be another thread rank's, which has left.
        _TorchWrapper._active_ddp_module = None


def _structure_of(module: nn.Module) -> _parallel.Structure:
    dicts = [d for m in module.modules() for d in (m._parameters, m._modules)]
    return _parallel.Structure([d for d in dicts if isinstance(d, dict)])


def _ignored_by(module: nn.Module) -> set[str]:
    # torch.compile's wrapper forwards this attribute, and prefixes the names.
    names = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return names | {f"_orig_mod.{name}" for name in names}


def _dicts(module: nn.Module, kind: str) -> Iterator[tuple[str, Any]]:
    """Each submodule's name with a dot, and its dict of one kind of tensor."""
    for name, each in module.named_modules():
        owner = getattr(each, kind)
        if not isinstance(owner, dict):  # a scripted module has a proxy
            owner = dict(owner.items())
        yield f"{name}." if name else "", owner


def _tensors(module: nn.Module, kind: str) -> _Named:
    ignored = _ignored_by(module)
    return [
        (prefix + key, tensor)
        for prefix, owner in _dicts(module, kind)
        for key, tensor in owner.items()
        if tensor is not None and prefix + key not in ignored
    ]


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

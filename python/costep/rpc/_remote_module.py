"""A module that lives on another worker."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from costep._errors import UsageError
from costep._torch_private import tree_map_only
from costep.rpc._calls import remote, rpc_async, rpc_sync
from costep.rpc._rref import RRef
from costep.rpc._worker import WorkerInfo, get_worker_info

_ModuleRef = RRef[torch.nn.Module]


def _make(
    make: Callable[..., Any], args: Any, kwargs: Any, device: str
) -> torch.nn.Module:
    module = make(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise UsageError(
            f"module_cls must make an nn.Module, but made a {type(module)}"
        )
    return module.to(device)


def _forward(module: _ModuleRef, device: str, args: Any, kwargs: Any) -> Any:
    if device == "cpu":
        return module.local_value()(*args, **kwargs)
    # The caller may have no such device.
    args, kwargs = tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs)
    )
    result = module.local_value()(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), result)


def _parameters(module: _ModuleRef, recurse: bool) -> list[RRef[Any]]:
    return [RRef(param) for param in module.local_value().parameters(recurse)]


def _train(module: _ModuleRef, mode: bool) -> None:
    module.local_value().train(mode)


def _parse(remote_device: str) -> tuple[WorkerInfo, str]:
    worker, _, device = remote_device.partition("/")
    rank = worker.removeprefix("rank:")
    is_rank = rank != worker and rank.isdecimal()
    info = get_worker_info(int(rank) if is_rank else worker)
    return info, str(torch.device(device or "cpu"))


def _refusal(worker: str) -> UsageError:
    return UsageError(
        f"a RemoteModule's parameters and state are on {worker!r}, out of "
        "reach of its own methods and a parent's. Train its "
        "remote_parameters() with a DistributedOptimizer, give it to a "
        "checkpoint as an entry of its own, or use get_module_rref(); take a "
        "parent's other parameters and state from its other children"
    )


class _Elsewhere(dict[str, Any]):
    """The empty table of a RemoteModule's parameters or buffers.

    A parent reads it directly, and would take it for all that there is.
    """

    def __init__(self, worker: str) -> None:
        self.worker = worker

    def items(self) -> NoReturn:
        raise _refusal(self.worker)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Elsewhere, (self.worker,)


class RemoteModule(torch.nn.Module):
    """Makes `module_cls(*args, **kwargs)` on a worker, and calls it there.

    `remote_device` is "NAME", "NAME/DEVICE" or "rank:RANK/DEVICE". For a C++
    worker, `module_cls` is the name that it gave to `add_module`. The
    constructor waits for the module. A RemoteModule can be passed in calls.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., torch.nn.Module] | str,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        owner, device = _parse(remote_device)
        if isinstance(module_cls, str):
            module = remote(owner, module_cls, args, kwargs)
            self._attach(module, device, module_cls)
        else:
            call = module_cls, args or (), kwargs or {}, device
            self._attach(remote(owner, _make, call), device, None)
        self.module_rref._reference.wait_until_made()

    @staticmethod
    def init_from_module_rref(
        remote_device: str, module_rref: _ModuleRef
    ) -> "RemoteModule":
        """A RemoteModule for a module that exists."""
        owner, device = _parse(remote_device)
        if owner != module_rref.owner():
            raise UsageError(
                f"the module is on {module_rref.owner_name()!r}, "
                f"not on {owner.name!r}"
            )
        module = RemoteModule.__new__(RemoteModule)
        module._attach(module_rref, device, None)
        return module

    def _attach(
        self, module: _ModuleRef, device: str, cpp_name: str | None
    ) -> None:
        super().__init__()
        self.module_rref, self.on = module, module.owner_name()
        self.device, self._cpp_name = device, cpp_name
        self._parameters = self._buffers = _Elsewhere(self.on)

    def _forward_call(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        if self._cpp_name:
            call = self.module_rref, *args
            return self.on, f"{self._cpp_name}.forward", call, kwargs
        return self.on, _forward, (self.module_rref, self.device, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module."""
        return rpc_sync(*self._forward_call(args, kwargs))

    def forward_async(
        self, *args: Any, **kwargs: Any
    ) -> torch.futures.Future[Any]:
        """Calls the module, and returns the result's future."""
        return rpc_async(*self._forward_call(args, kwargs))

    def remote_parameters(self, recurse: bool = True) -> list[RRef[Any]]:
        """References to the parameters, for a DistributedOptimizer."""
        name = self._cpp_name
        function = f"{name}.parameters" if name else _parameters
        return list(rpc_sync(self.on, function, (self.module_rref, recurse)))

    def get_module_rref(self) -> _ModuleRef:
        """A reference to the module."""
        return self.module_rref

    def train(self, mode: bool = True) -> "RemoteModule":
        """Sets the mode of the module."""
        function = f"{self._cpp_name}.train" if self._cpp_name else _train
        rpc_sync(self.on, function, (self.module_rref, mode))
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"{self.on}/{self.device}"

    def _apply(
        self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> "RemoteModule":
        # A parent's conversion comes here. To raise would leave it half done.
        types = torch.float16, torch.float32
        if any(fn(torch.empty(1, dtype=t)).dtype != t for t in types):
            warnings.warn(
                f"the new dtype does not reach the module on {self.on!r}; "
                "convert it with get_module_rref().remote().to(dtype)",
                stacklevel=2,
            )
        return self

    # Each of these would act on the empty local shell, and seem to succeed.
    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal(self.on)

    parameters = named_parameters = buffers = named_buffers = _refuse
    state_dict = _load_from_state_dict = _refuse
    to = cpu = cuda = type = requires_grad_ = _refuse
    half = bfloat16 = float = double = _refuse

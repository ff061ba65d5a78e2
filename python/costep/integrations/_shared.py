"""What the three integrations do alike."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from costep import _optim
from costep._data_parallel import DistributedDataParallel
from costep._errors import UsageError
from costep.integrations._local_sgd import PostLocalSGD
from costep.optim import Optimizer, PostLocalSGDOptimizer
from costep.optim._functional import twin_of
from costep.optim._optimizer import params_of


@contextmanager
def needs(package: str) -> Iterator[None]:
    """Explains the failure of a framework's import."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"costep.integrations.{package} needs the package {error.name}: "
            f'pip install "costep[{package}]"',
            name=error.name,
        ) from error


def backend_for(device: torch.device) -> str | None:
    """None for a device that the framework knows better."""
    return {"cpu": "costep", "cuda": "cpu:costep,cuda:nccl"}.get(device.type)


def become_twin(optimizer: torch.optim.Optimizer) -> None:
    """Makes one of PyTorch's optimizers costep's, if that does the same.

    The object stays, since schedulers and the user refer to it.
    """
    twin = twin_of(type(optimizer))
    patched = vars(optimizer).get("step")
    if (
        twin is None
        or isinstance(optimizer, Optimizer)
        or not (patched is None or hasattr(patched, "_wrapped_by_lr_sched"))
    ):
        return
    try:
        _optim.check_groups(twin._rule, optimizer.param_groups)
    except UsageError:  # as with capturable=True
        return
    saved = optimizer.state_dict()
    optimizer.__class__ = twin
    optimizer.__setstate__({})  # which lets step hooks see the new class
    if saved["state"]:
        optimizer.load_state_dict(saved)
    if patched is not None:  # a scheduler's, which calls the old class
        reference = weakref.ref(optimizer)

        def step(*args: Any, **kwargs: Any) -> Any:
            own: Any = reference()
            own._opt_called = True
            return type(own).step(own, *args, **kwargs)

        vars(step)["_wrapped_by_lr_sched"] = True
        vars(optimizer)["step"] = step


class Pairing:
    """Brings wrappers and their optimizers together."""

    def __init__(self, local_sgd: PostLocalSGD | None) -> None:
        if not isinstance(local_sgd, PostLocalSGD | None):
            raise TypeError(
                "local_sgd must be a PostLocalSGD or a DiLoCo of "
                f"costep.integrations, but is {local_sgd!r}"
            )
        self.local_sgd = local_sgd
        self._averaged_at: dict[PostLocalSGDOptimizer, int] = {}

    def pair(self, wrapper: DistributedDataParallel, optimizer: Any) -> Any:
        """Fuses `optimizer`, or returns it wrapped for local SGD, once."""
        paired = vars(wrapper._connected()).setdefault("paired", [])
        own = set(map(id, wrapper.parameters()))
        if (
            isinstance(optimizer, PostLocalSGDOptimizer)
            or any(optimizer is each() for each in paired)
            or own.isdisjoint(map(id, params_of(optimizer)))
        ):
            return optimizer
        paired.append(weakref.ref(optimizer))
        if self.local_sgd:
            optimizer = self.local_sgd._wrap(
                wrapper, optimizer, len(paired) == 1
            )
            self._averaged_at[optimizer] = 0
        elif isinstance(optimizer, Optimizer) and not any(
            group.get("differentiable") for group in optimizer.param_groups
        ):
            wrapper.fuse_optimizer(optimizer)
        return optimizer

    def synchronize(self) -> None:
        """Averages the replicas, unless no step has come since."""
        for optimizer, step in self._averaged_at.items():
            if step != optimizer.averager.step:
                optimizer.synchronize()
                self._averaged_at[optimizer] = optimizer.averager.step

    def note_load(self) -> None:
        """The replicas may differ, whatever step they stand at."""
        self._averaged_at = dict.fromkeys(self._averaged_at, -1)

    def is_synchronized(self) -> bool:
        return all(o.averager.step == at for o, at in self._averaged_at.items())

    def clear(self) -> None:
        self._averaged_at.clear()

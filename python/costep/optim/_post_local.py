"""An optimizer that steps locally, and averages the model on a schedule."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import StateDict

from costep import _averaging
from costep._errors import UsageError
from costep._model_averager import ModelAverager
from costep._per_rank import PerRank
from costep._torch_private import disable_dynamo, foreach_mul_
from costep.optim._optimizer import Optimizer, params_of
from costep.optim._post_local_registry import registry
from costep.optim._post_local_tensors import (
    buffers_by_name,
    moments_by_name,
)
from costep.optim._scaling import handed_on, scaling_of
from costep.optim._torch_state_dict import IN_GROUP, spare_our_optimizers


def _of_inner(name: str) -> Any:
    """Loading a state replaces these objects, so they must not be copied."""
    return property(
        lambda self: getattr(self.optim, name),
        lambda self, value: setattr(self.optim, name, value),
    )


class PostLocalSGDOptimizer(torch.optim.Optimizer):
    """Steps `optim` on this rank alone, and then lets `averager` take its turn.

    Either may be costep's, PyTorch's or your own. Groups, options and state are
    those of `optim`, so a scheduler can take either optimizer. Where it keeps
    master weights, the averager gets those in place of the rounded parameters.

    Args:
        buffers: A module whose buffers are averaged with the parameters, or the
            buffers themselves. Those of integers, those that are equal on all
            ranks, and those that DDP is told to ignore are left alone.
        average_state: Averages the moments of `optim` too.
    """

    param_groups = _of_inner("param_groups")
    state = _of_inner("state")
    defaults = _of_inner("defaults")
    grad_norm_group = _of_inner("grad_norm_group")

    # GradScaler must call step() even after an overflow, which may be this
    # rank's alone.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optim: torch.optim.Optimizer,
        averager: Any,
        *,
        buffers: torch.nn.Module | Iterable[torch.Tensor] | None = None,
        average_state: bool = False,
    ) -> None:
        if not isinstance(optim, torch.optim.Optimizer):
            raise TypeError(f"expected an optimizer, but got {optim!r}")
        if isinstance(optim, PostLocalSGDOptimizer):
            raise UsageError(
                "this optimizer has an averager already; for several schedules "
                "use a HierarchicalModelAverager"
            )
        if not hasattr(averager, "average_parameters"):
            raise TypeError(f"expected a ModelAverager, but got {averager!r}")
        self.optim = optim
        self.averager = averager
        if not (buffers is None or isinstance(buffers, torch.nn.Module)):
            buffers = list(buffers)
        self._buffers = buffers
        self._average_state = average_state
        self._has_extras = buffers is not None or average_state
        signature = inspect.signature(averager.average_parameters)
        if self._has_extras and "extras" not in signature.parameters:
            raise UsageError(
                f"{type(averager).__name__} cannot average buffers or state, "
                "since its average_parameters does not take `extras`. Add "
                "that argument, or leave out `buffers` and `average_state`; "
                "for post_local_sgd, pass average_buffers=False"
            )
        self._require_local_update()
        self.__setstate__({})  # the base class's tables of hooks
        if hasattr(averager, "_follow"):
            averager._follow(params_of(optim))
        registry.add(self)
        spare_our_optimizers()

    def __repr__(self) -> str:
        return repr(self.optim)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "a PostLocalSGDOptimizer holds a process group, so it cannot be "
            "pickled or copied; use state_dict()"
        )

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the inner optimizer, and then the averager, once.

        A step that a `GradScaler` skips still counts, and joins its averaging.
        """
        self._require_local_update()
        if hasattr(self.averager, "_notice_loads"):  # before the weights move
            self.averager._notice_loads()
        loss = self._step_inner(closure)
        self._advance()
        return loss

    def _advance(self) -> None:
        if getattr(self.averager, "is_due", lambda: True)():
            self._average(self.averager.average_parameters)
            if hasattr(self.averager, "_notice_loads"):  # it saw master weights
                self.averager._loads.follow(params_of(self))
        else:
            self.averager.average_parameters(self.param_groups)

    def synchronize(self) -> None:
        """Average over all ranks now, as before an evaluation or an export."""
        own = type(self.averager)
        method = getattr(own, "synchronize", ModelAverager.synchronize)
        self._average(partial(method, self.averager))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optim.zero_grad(set_to_none=set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def state_dict(self) -> StateDict:
        """This rank's state: that of `optim`, with the averager's "step".

        Whatever else the averager keeps is under "averager". The first group
        refers to both again, for tools that keep only state and groups.
        """
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        rest = dict(self._averager.state_dict())
        own = {"step": rest.pop("step")}
        if rest:
            own["averager"] = rest
        saved = self.optim.state_dict() | own
        # torch.distributed.checkpoint loads a tuple whole. From a dict it would
        # load only those tensors that a new averager has already.
        first, *others = saved["param_groups"]
        saved["param_groups"] = [first | {IN_GROUP: (own,)}, *others]
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a state of this class, of PyTorch's, or of `optim` alone."""
        saved = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        groups = [dict(group) for group in saved["param_groups"]]
        for group in groups:
            for copy in group.pop(IN_GROUP, ()):
                saved = copy | saved
        saved["param_groups"] = groups
        if "step" not in saved:
            warnings.warn(
                "the state has no step counter, so the averager starts from 0",
                stacklevel=2,
            )
        own = {"step": saved.pop("step", 0), **saved.pop("averager", {})}
        earlier = self._averager.state_dict()
        self._averager.load_state_dict(own)
        try:
            self.optim.load_state_dict(saved)
        except BaseException:
            self._averager.load_state_dict(earlier)
            raise
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _create_state(
        self, of_another: Callable[[torch.optim.Optimizer], None]
    ) -> None:
        of_another(self.optim)

    def _checkpoint_entries(self) -> dict[str, Any]:
        return {"": PerRank(self.optim, "mean"), "averager": self._averager}

    @property
    def _averager(self) -> Any:
        """The averager, as something that has a state."""
        has_state = hasattr(self.averager, "state_dict")
        return self.averager if has_state else _StepCounter(self.averager)

    def _require_local_update(self) -> None:
        if isinstance(self.optim, Optimizer):
            if self.optim._mirror.placement():
                core = self.optim._mirror.core(self.optim)
                _averaging.require_local_update(core)
        elif hasattr(self.optim, "consolidate_state_dict"):
            raise UsageError(
                "local SGD needs each rank to update its whole model, but "
                f"{type(self.optim).__name__} shares the update out"
            )

    def _step_inner(self, closure: Callable[[], Any] | None) -> Any:
        arguments = () if closure is None else (closure,)
        scaling = scaling_of(self)
        if not scaling:
            return self.optim.step(*arguments)
        scales = getattr(self.optim, "_step_supports_amp_scaling", False)
        with handed_on(scaling if scales else {}, self, self.optim):
            if scales or self._unscale(**scaling):
                return self.optim.step(*arguments)
        return None

    def _unscale(self, found_inf: Any = None, grad_scale: Any = None) -> bool:
        """Does GradScaler's part for `optim`, and says whether to step."""
        if found_inf:
            return False
        grads = [p.grad for p in params_of(self) if p.grad is not None]
        if grad_scale is not None and grads:
            with torch.no_grad():
                foreach_mul_(grads, 1 / float(grad_scale))
        return True

    def _average(self, method: Callable[..., object]) -> None:
        def run(weights: list[torch.Tensor], extras: dict[str, Any]) -> None:
            rest = iter(weights)
            groups = [
                group | {"params": [next(rest) for _ in group["params"]]}
                for group in self.param_groups
            ]
            if self._buffers is not None:
                extras |= buffers_by_name(self._buffers)
            method(groups, **({"extras": extras} if self._has_extras else {}))

        optim, moments = self.optim, self._average_state
        if isinstance(optim, Optimizer):
            _averaging.average_exactly(optim._mirror.core(optim), moments, run)
        else:
            run(params_of(optim), moments_by_name(optim) if moments else {})


class _StepCounter:
    """The state of one of PyTorch's averagers."""

    def __init__(self, averager: Any) -> None:
        self.averager = averager

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.averager.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.averager.step = state_dict.get("step", 0)

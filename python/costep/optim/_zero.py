"""An optimizer whose state is divided among the ranks."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim.optimizer import ParamsT, StateDict

from costep import _groups, _parallel
from costep._errors import UsageError
from costep.optim import _fusing
from costep.optim._functional import native_twin_of
from costep.optim._optimizer import (
    Optimizer,
    own_defaults,
    params_of,
    unwrapped,
)
from costep.optim._scaling import handed_on, scaling_of
from costep.optim._zero_by_tensor import ByTensor


class ZeroRedundancyOptimizer(torch.optim.Optimizer, Joinable):
    """Keeps a share of an optimizer's state on each rank.

    It steps on gradients that are averaged already, by any data parallel
    wrapper, updates this rank's share of the weights, and sends that to the
    others. Every rank makes the same calls. A costep class, or a `torch.optim`
    class that has a costep twin, is divided evenly by element. Muon, Adafactor
    and any other class are divided by whole tensors.

    `overlap_with_ddp` moves the update into the backward pass of the
    `costep.DistributedDataParallel` that wraps the parameters. It needs no
    hook, and `step()` may be left out. `parameters_as_bucket_view` changes
    nothing.

    >>> import costep
    >>> def train(rank):
    ...     weight = torch.ones(4, requires_grad=True)
    ...     zero = ZeroRedundancyOptimizer([weight], torch.optim.SGD, lr=0.25)
    ...     weight.grad = torch.arange(4.0)
    ...     zero.step()
    ...     return weight.tolist()
    >>> costep.spawn(train, 2, threads=True)[1]
    [1.0, 0.75, 0.5, 0.25]

    Attributes:
        optim: This rank's optimizer, whose `state` is this rank's part.
    """

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[torch.optim.Optimizer],
        process_group: dist.ProcessGroup | None = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        if not isinstance(optimizer_class, type):
            raise TypeError(f"expected a class, but got {optimizer_class!r}")
        if issubclass(optimizer_class, torch.optim.LBFGS):
            raise UsageError(
                "LBFGS searches along all parameters at once, so they cannot "
                "be divided; use it without ZeroRedundancyOptimizer"
            )
        self._twin = native_twin_of(optimizer_class)
        super().__init__(params, defaults)
        Joinable.__init__(self)
        self.process_group = _groups.process_group(process_group)
        _groups.note_device(next((p.device for p in params_of(self)), None))
        self.rank = self.process_group.rank()
        self.world_size = self.process_group.size()
        self.parameters_as_bucket_view = parameters_as_bucket_view
        self.optim: torch.optim.Optimizer
        self._parts: Optimizer | ByTensor
        if self._twin:
            ours = self._twin(self.param_groups, **defaults)
            self._parts = self.optim = ours
            self._create_state = ours._create_state
            self._joiner = _parallel.place_zero(
                ours._mirror.core(ours), _groups.native(self.process_group)
            )
            if overlap_with_ddp:
                _overlap(ours)
        elif overlap_with_ddp:
            raise UsageError(
                "overlap_with_ddp needs a class that costep has a rule for, "
                f"not {optimizer_class.__qualname__}"
            )
        else:
            self._parts = ByTensor(self, optimizer_class)
            self.optim, self._joiner = self._parts.optim, self._parts.joiner
        self.defaults = self.optim.defaults
        own = weakref.proxy(self)
        self._joiner.set_step(lambda: own._parts.step())
        self._follow()
        # A checkpoint may load this rank's optimizer directly.
        self.optim.register_load_state_dict_post_hook(lambda _: self._follow())

    def _follow(self) -> None:
        if isinstance(self._parts, ByTensor):
            self._parts.follow()
        else:
            self.param_groups = self.optim.param_groups

    @property
    def state(self) -> Any:
        """That of `optim` for costep's rules, and otherwise empty."""
        ours = rule_optimizer(self)
        return ours.state if ours else vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state
        if ours := rule_optimizer(self):
            ours.state = state

    @property
    def grad_norm(self) -> float | None:
        """The norm before clipping in the last update, or None."""
        return getattr(self.optim, "grad_norm", None)

    @property
    def grad_norm_group(self) -> Any:
        """That of `optim`: the ranks over whose parts the norm is taken."""
        return getattr(self.optim, "grad_norm_group", None)

    @grad_norm_group.setter
    def grad_norm_group(self, group: Any) -> None:
        vars(self.optim)["grad_norm_group"] = group

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return getattr(self._parts, "_step_supports_amp_scaling", False)

    def step(
        self, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        """Update this rank's share, and exchange the new weights."""
        joined = self._join_config.enable  # idle ranks need gradients first
        if closure and isinstance(self._parts, ByTensor) and not joined:
            return self._parts.step(closure=closure, **kwargs)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with handed_on(scaling_of(self), self, self.optim):
            self._parts.step(**kwargs)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop each `.grad`, or fill it with zeros, whoever owns it."""
        self._parts.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, on every rank."""
        if hasattr(self, "_parts"):
            self._parts.add_param_group(param_group)
        else:  # the base class is being built
            if self._twin and "rule" in param_group:
                empty = self._twin([{"params": []}], **self.defaults)
                param_group |= own_defaults(param_group, empty.defaults)
            super().add_param_group(param_group)

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Gather the state on rank `to`, or with None on every rank.

        All ranks call this. It lasts until the next step.
        """
        self._parts.consolidate_state_dict(to)

    def state_dict(self) -> StateDict:
        """The whole state, once consolidated, as `optimizer_class` has it."""
        return self._parts.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Keep this rank's share of a whole state. Every rank calls this."""
        self._parts.load_state_dict(state_dict)

    @property
    def _join_config(self) -> Any:
        return self._join

    @_join_config.setter
    def _join_config(self, config: Any) -> None:
        self._join, own = config, weakref.proxy(self)
        if hasattr(self, "_joiner"):
            self._joiner.set_join(
                bool(config.enable), True, lambda: Join.notify_join_context(own)
            )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For `torch.distributed.algorithms.Join`."""
        return _Shadow(self)

    @property
    def join_device(self) -> torch.device:
        first: torch.Tensor = params_of(self)[0]
        return first.device

    @property
    def join_process_group(self) -> dist.ProcessGroup:
        return self.process_group

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError(
            "a ZeroRedundancyOptimizer cannot be copied or pickled; save its "
            "state_dict()"
        )


def rule_optimizer(optimizer: object) -> Optimizer | None:
    """The costep optimizer that `optimizer` is or divides, if there is one."""
    optimizer = unwrapped(optimizer)
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        optimizer = getattr(optimizer, "_parts", None)
    return optimizer if isinstance(optimizer, Optimizer) else None


def _overlap(optimizer: Optimizer) -> None:
    reducer = _parallel.wrapper_of(params_of(optimizer))
    if reducer is None:
        raise UsageError(
            "overlap_with_ddp needs parameters that a "
            "costep.DistributedDataParallel has wrapped already"
        )
    _fusing.fuse(reducer, optimizer, _parallel.Timing.UNATTENDED)


class _Shadow(JoinHook):
    def __init__(self, zero: ZeroRedundancyOptimizer) -> None:
        self._zero = zero

    def main_hook(self) -> None:
        zero = self._zero
        wrapper = _parallel.wrapper_of(params_of(zero))
        if not (wrapper and zero.optim in wrapper.fused):  # else it sees to it
            zero._joiner.follow()
            zero.zero_grad()

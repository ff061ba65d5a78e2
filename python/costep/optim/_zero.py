"""An optimizer whose state is divided among the ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim.optimizer import ParamsT, StateDict

from costep import _groups
from costep._errors import UsageError
from costep.optim._functional import native_twin_of
from costep.optim._optimizer import Optimizer, params_of
from costep.optim._scaling import handed_on, scaling_of
from costep.optim._zero_parts import ByElement, ByTensor, options_of


class ZeroRedundancyOptimizer(torch.optim.Optimizer, Joinable):
    """Keeps a share of an optimizer's state on each rank.

    It steps on gradients that are averaged already, by any data parallel
    wrapper, updates this rank's share of the weights, and sends that to the
    others. Every rank makes the same calls. A costep class, or a `torch.optim`
    class that has a costep twin, is divided evenly by element; any other class
    by whole tensors.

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
        optim: This rank's optimizer.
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
        super().__init__(params, defaults)
        Joinable.__init__(self)
        self.process_group = _groups.process_group(process_group)
        self.rank = self.process_group.rank()
        self.world_size = self.process_group.size()
        self.parameters_as_bucket_view = parameters_as_bucket_view
        self._parts: ByElement | ByTensor
        if twin := native_twin_of(optimizer_class):
            self._parts = ByElement(self, twin, overlap_with_ddp)
        elif overlap_with_ddp:
            raise UsageError(
                "overlap_with_ddp needs a class that costep has a rule for, "
                f"not {optimizer_class.__qualname__}"
            )
        else:
            self._parts = ByTensor(self, optimizer_class)
        self.optim: torch.optim.Optimizer = self._parts.optim
        self.defaults = self.optim.defaults
        self._parts.follow(self)
        # A checkpoint may load this rank's optimizer directly.
        self.optim.register_load_state_dict_post_hook(
            lambda _: self._parts.follow(self)
        )

    @property
    def grad_norm(self) -> float | None:
        """The norm before clipping in the last update, or None."""
        return getattr(self.optim, "grad_norm", None)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return isinstance(self._parts, ByElement) and bool(
            self._parts.optim._step_supports_amp_scaling
        )

    def step(
        self, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        """Update this rank's share, and exchange the new weights."""
        joined = self._join_config.enable  # idle ranks need gradients first
        if closure and isinstance(self._parts, ByTensor) and not joined:
            return self._step(True, closure=closure, **kwargs)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(has_inputs=True, **kwargs)
        return loss

    def _step(self, has_inputs: bool, **kwargs: Any) -> Any:
        scaling = scaling_of(self)
        if self._join_config.enable and not self._parts.is_fused():
            if has_inputs:
                Join.notify_join_context(self)
            scaling = self._inform_idle_ranks(has_inputs, scaling)
        with handed_on(scaling, self, self.optim):
            return self._parts.step(self, **kwargs)

    def _inform_idle_ranks(
        self, has_inputs: bool, scaling: dict[str, Any]
    ) -> dict[str, Any]:
        """Gives the ranks that are out of inputs all that the step needs."""
        group, params = self.process_group, params_of(self)
        busy = torch.zeros(self.world_size, device=self.join_device)
        busy[self.rank] = has_inputs
        dist.all_reduce(busy, group=group)
        if busy.all():
            return scaling
        grads = [param.grad for param in params]
        news: list[Any] = [options_of(self), grads, scaling]
        if not has_inputs:
            news = [None] * 3
        root = dist.get_global_rank(group, int(busy.argmax()))
        dist.broadcast_object_list(news, root, group, self.join_device)
        if not has_inputs:
            for own, options in zip(self.param_groups, news[0], strict=True):
                own.update(options)
            for param, grad in zip(params, news[1], strict=True):
                param.grad = None if grad is None else grad.to(param.device)
        return dict(news[2])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop each `.grad`, or fill it with zeros, whoever owns it."""
        if isinstance(self._parts, ByElement):
            self.optim.zero_grad(set_to_none)
        else:
            super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, on every rank."""
        if hasattr(self, "_parts"):
            self._parts.add_param_group(self, param_group)
        else:
            super().add_param_group(param_group)

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Gather the state on rank `to`, or with None on every rank.

        All ranks call this. It lasts until the next step.
        """
        self._parts.consolidate(self, to)

    def state_dict(self) -> StateDict:
        """The whole state, once consolidated, as `optimizer_class` has it."""
        return self._parts.state_dict(self)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Keep this rank's share of a whole state. Every rank calls this."""
        self._parts.load_state_dict(self, state_dict)

    def _shard_again(self) -> None:
        assert isinstance(self._parts, ByElement)
        self._parts.shard()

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
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        optimizer = optimizer.optim
    return optimizer if isinstance(optimizer, Optimizer) else None


class _Shadow(JoinHook):
    def __init__(self, zero: ZeroRedundancyOptimizer) -> None:
        self._zero = zero

    def main_hook(self) -> None:
        if not self._zero._parts.is_fused():  # else the wrapper sees to it
            self._zero._step(has_inputs=False)
            self._zero.zero_grad()

"""The base class: torch.optim's interface over the C++ optimizer."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, wraps
from itertools import count
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch.optim.optimizer import ParamsT, StateDict

from costep import _optim
from costep._errors import UsageError
from costep._torch_private import disable_dynamo, is_profiling
from costep.optim import _shards
from costep.optim._loading import EXTRAS, Restored, restore
from costep.optim._own_parts import AddUp, norm_across_ranks
from costep.optim._step_hooks import others_look_on
from costep.optim._torch_state_dict import spare_our_optimizers

_Loss = TypeVar("_Loss")

# What a group with a "rule" of its own takes from the optimizer's options.
_INHERITED = ("lr", "weight_decay", "maximize", "differentiable", *EXTRAS)

# The classes in which Accelerate and Lightning wrap an optimizer.
_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer"}


class Optimizer(torch.optim.Optimizer):
    """The base class of costep's optimizers.

    Each follows its namesake in `torch.optim`, and exchanges state with it.
    `foreach` and `fused` change nothing, and `capturable` is refused. There are
    more options, for the optimizer or for a group:

    - `max_grad_norm` clips inside the update, by the norm over all groups that
      set it, and leaves `.grad` as it is.
    - `master_weights` keeps the state, and a copy of each float16 or bfloat16
      parameter, in float32.
    - `state_dtype` stores the moments of SGD, Adam, AdamW and Muon as
      `torch.int8`, `torch.bfloat16` or `torch.float32`.
    - `stochastic_rounding` rounds half-precision weights and state up or down
      at random, so that on average no update is lost.

    A group with the key "rule", such as `"rule": "AdamW"`, runs that class's
    rule. It has that class's defaults, except for those options and for `lr`,
    `weight_decay`, `maximize` and `differentiable`.

    Attributes:
        grad_norm_group: The process group whose ranks each hold a part of the
            model, as in a pipeline or under FSDP. `max_grad_norm` then clips by
            the norm over all parts, and all of those ranks must step together.
    """

    grad_norm_group: Any = None

    _rule: ClassVar[str]
    _result = _optim.Result()
    _places: Mapping[int, tuple[int, int, int]] = {}

    # For costep's GradScaler and sharded gradients.
    _loss_scale: float | None = None

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if not hasattr(self, "_rule"):
            raise TypeError(
                "costep.optim.Optimizer runs only C++ rules; derive a Python "
                "optimizer from torch.optim.Optimizer"
            )
        _optim.check_groups(self._rule, [{**defaults, "params": []}])
        super().__init__(params, defaults)

    @staticmethod
    def profile_hook_step(func: Callable[..., _Loss]) -> Callable[..., _Loss]:
        """PyTorch's wrapper, but only while a hook or a profiler looks on."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, /, *args: Any, **kwargs: Any) -> _Loss:
            if (
                is_profiling()
                or self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or others_look_on()
            ):
                return observed(self, *args, **kwargs)
            return func(self, *args, **kwargs)

        return step

    @cached_property
    def _mirror(self) -> _optim.Mirror:
        spare_our_optimizers()
        return _optim.Mirror(self._rule)

    def _create_state(self, _of_another: object) -> None:
        """If there is no state, make that which a first step starts from."""
        try:
            self._mirror.require_whole_state()
        except UsageError:  # a step has divided it, so there is state
            return
        if self.state:
            return
        groups = [
            group | {"params": [p for p in group["params"] if p.requires_grad]}
            for group in self.param_groups
        ]
        trainable = SimpleNamespace(param_groups=groups, state={})
        _optim.Mirror(self._rule).create_state(trainable)
        self.state.update(trainable.state)

    @property
    def state(self) -> Any:
        """Each parameter's state, which may be edited, as in `torch.optim`.

        A fused optimizer first reads all of it from its peers' memory. Under
        ZeRO it is this rank's part, and with `shard_gradients` it must have
        been consolidated.
        """
        self._mirror.show_state(self)
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self._mirror.show_state(self)
        vars(self)["state"] = state

    @property
    def grad_norm(self) -> float | None:
        """The norm before clipping in the last step. It may wait for a GPU."""
        return self._result.wait()[0]

    def _norm_across_ranks(self, first_part: int | None) -> AddUp | None:
        devices = (p.device for g in self.param_groups for p in g["params"])
        device = next(devices, torch.device("cpu"))
        return norm_across_ranks(self.grad_norm_group, first_part, device)

    @property
    def _skipped(self) -> bool:
        return self._result.wait()[1]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # GradScaler refuses to unscale float16 gradients itself. Otherwise it
        # may, since some trainers will not clip for an optimizer that unscales.
        return any(group.get("master_weights") for group in self.param_groups)

    def _steps_on_shards(self) -> bool:
        return self._mirror.has_subclasses(self) and _shards.can_step(self)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    @disable_dynamo
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Update each parameter that has a `.grad`.

        `closure` is called first, with gradients enabled, and its result is
        returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # GradScaler sets these two for the length of its call.
        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None:  # a plain 0 if there are no gradients
            found_inf = torch.as_tensor(found_inf)
        scale = getattr(self, "grad_scale", None)
        if self._steps_on_shards():
            self._result = _shards.step(self, None, scale, found_inf)
        else:
            self._result = self._mirror.step(
                self, self._loss_scale, scale, found_inf
            )
        return loss

    @disable_dynamo
    def apply_gradients(self, grads: Iterable[torch.Tensor | None]) -> None:
        """Update from one gradient per parameter, and leave `.grad` alone.

        Gradients follow the order of the parameters, group after group. None
        skips a parameter. Step hooks do not run.

        >>> from costep.optim import SGD
        >>> a, b = torch.ones(2), torch.ones(2)
        >>> SGD([a, b], lr=0.5).apply_gradients([torch.ones(2), None])
        >>> a, b
        (tensor([0.5000, 0.5000]), tensor([1., 1.]))
        """
        if self._steps_on_shards():
            self._result = _shards.step(self, list(grads))
        else:
            self._result = self._mirror.apply_gradients(self, grads)
        self._opt_called = True  # what schedulers ask about

    @disable_dynamo
    def step_param(
        self, param: torch.Tensor, grad: torch.Tensor | None
    ) -> None:
        """Update one parameter, which joins the last group if it is new."""
        if any(group.get("max_grad_norm") for group in self.param_groups):
            raise UsageError("max_grad_norm needs all gradients in one call")
        place = self._place_of(param)
        if place is None:
            self.param_groups[-1]["params"].append(param)
            try:
                self.step_param(param, grad)
            except Exception:
                self.param_groups[-1]["params"].pop()
                raise
        elif self._mirror.placement():
            params = params_of(self)
            self.apply_gradients([grad if p is param else None for p in params])
        else:
            self._mirror.step_param(self, *place, param, grad)
            self._result = _optim.Result()
            self._opt_called = True

    def _place_of(
        self, param: torch.Tensor
    ) -> tuple[dict[str, Any], int] | None:
        """The group and number of `param`, from a table that may be stale."""
        groups = self.param_groups
        with suppress(KeyError, IndexError):
            g, i, index = self._places[id(param)]
            if groups[g]["params"][i] is param:
                return groups[g], index
        numbers = count()
        self._places = {
            id(each): (g, i, next(numbers))
            for g, group in enumerate(groups)
            for i, each in enumerate(group["params"])
        }
        return self._place_of(param) if id(param) in self._places else None

    @disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop each `.grad`, or fill it with zeros."""
        self._mirror.zero_grad(self, set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with options that replace the optimizer's own."""
        if isinstance(param_group, dict):
            param_group |= own_defaults(param_group, self.defaults)
        super().add_param_group(param_group)
        try:
            _optim.check_groups(self._rule, self.param_groups[-1:])
            if self._mirror.placement():
                self._mirror.core(self)  # which tells it, and it may refuse
        except Exception:
            self.param_groups.pop()
            raise

    def consolidate_state_dict(self, to: int | None = None) -> None:
        """Gather sharded state on rank `to`, or on every rank.

        All ranks call this. `state` and `state_dict()` are then whole until
        the next step. Only ZeRO and `shard_gradients` need it.
        """
        self._mirror.consolidate(self, to)

    def state_dict(self) -> StateDict:
        """The options and state, in the format of `torch.optim`.

        With ZeRO or `shard_gradients`, it must be consolidated first.
        """
        self._mirror.require_whole_state()
        self._mirror.publish(self)
        saved = super().state_dict()
        if self._mirror.is_divided():  # the next step puts shards in its dicts
            saved["state"] = {k: dict(v) for k, v in saved["state"].items()}
        for group in saved["param_groups"]:
            if group.get("state_dtype") is torch.int8:
                # PyTorch's fused kernels would take the codes for numbers. Its
                # other forms refuse them.
                group["fused"] = None
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Copy in a state of this optimizer or of its twin in `torch.optim`.

        The saved options win. Those that `torch.optim` lacks keep their values
        where the state does not name them. `state_dtype` always does, and the
        state converts to it.
        """
        self._mirror.publish(self)
        # As the last hook it sees what the user's hooks made of the state.
        with self.register_load_state_dict_pre_hook(restore):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._mirror.require_whole_state()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "state" not in state:
            return
        own = vars(self)["state"]
        for param, value in own.items():
            if isinstance(value, Restored):
                own[param] = value.state
        self._mirror.adopt_state(self)


def _options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The defaults of the groups, from a constructor's `locals()`."""
    return {
        name: value
        for name, value in arguments.items()
        if name not in ("self", "params", "__class__")
        and (name not in EXTRAS or value is not EXTRAS[name])
    }


def own_defaults(
    group: dict[str, Any], defaults: dict[str, Any]
) -> dict[str, Any]:
    """The options that a group with a "rule" of its own has left out."""
    if "rule" not in group:
        return {}
    kinds = {
        vars(each).get("_rule"): each for each in Optimizer.__subclasses__()
    }
    if not isinstance(group["rule"], str) or group["rule"] not in kinds:
        names = ", ".join(sorted(name for name in kinds if name))
        raise UsageError(
            f"a group's rule must be one of {names}, but is {group['rule']!r}"
        )
    kind: Any = kinds[group["rule"]]
    own = kind([{"params": []}]).defaults
    own |= {name: defaults[name] for name in _INHERITED if name in defaults}
    return {name: value for name, value in own.items() if name not in group}


def params_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The parameters, or references to them, group after group."""
    return [p for group in optimizer.param_groups for p in group["params"]]


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's or Lightning's wrapper, or itself."""
    while _WRAPPERS & {each.__name__ for each in type(optimizer).__mro__}:
        optimizer = optimizer.optimizer
    return optimizer

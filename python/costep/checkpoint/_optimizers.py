"""Shows each kind of Python optimizer to the compiled module."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from costep import _optim, _rpc, optim
from costep.optim._optimizer import params_of
from costep.optim._zero import rule_optimizer
from costep.rpc._python_optimizer import GROUP_CHANGES

_Dict = dict[str, Any]
_Change = tuple[Callable[[], object], Callable[[], object]]

_PARAMS = ("params", "param_names")

# These say how an optimizer runs, which is for the present job to decide.
_LOCAL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


def adapter_of(optimizer: torch.optim.Optimizer) -> "Adapter":
    inner = optimizer
    if isinstance(optimizer, optim.ZeroRedundancyOptimizer):
        inner = optimizer.optim
    if isinstance(inner, optim.DistributedOptimizer):
        return _Remote(inner)
    if isinstance(inner, optim.Optimizer) and inner._mirror.placement():
        return _Placed(inner)
    return _Plain(optimizer, inner)


def _rule_of(kind: type) -> str:
    """The name that an optimizer's class shares with its twins and heirs."""
    if issubclass(kind, optim.Optimizer):
        return kind._rule
    for base in kind.__mro__:
        is_torchs = base.__module__.startswith("torch.optim")
        if is_torchs and base is not torch.optim.Optimizer:
            return base.__name__
    return kind.__name__


def _options_of(group: _Dict) -> _Dict:
    """Without `state_dtype`, which the saved tensors show."""
    return {
        k: v for k, v in group.items() if k not in (*_PARAMS, "state_dtype")
    }


def _with_options(group: _Dict, saved: _Dict) -> _Dict:
    return group | {k: v for k, v in saved.items() if k not in _LOCAL_OPTIONS}


def _drop_costeps_options(group: _Dict, present: _Dict) -> None:
    """Leaves in `group` what an optimizer with the `present` options heeds."""
    for name in {"master_weights", "stochastic_rounding"} - present.keys():
        group.pop(name, None)
    if "max_grad_norm" not in present and group.pop("max_grad_norm", None):
        warnings.warn(
            "the checkpoint has max_grad_norm, which only costep's optimizers "
            "apply; call clip_grad_norm_ to go on clipping",
            stacklevel=2,
        )


class Adapter:
    """What bindings/checkpoint/optimizer.cpp asks of an optimizer.

    The state lies in `core()`, with `owners()`, or else in a subclass's
    `states()`. Each subclass also has `prepare(options, states, extra)`, which
    returns two functions: one applies a load, and the other undoes it.
    """

    def __init__(self, optimizer: Any, rule: str) -> None:
        self._optimizer = optimizer
        self._rule = rule

    def groups(self) -> list[tuple[str, _Dict, list[Any]]]:
        """Each group's rule, options and parameters; None for a remote one."""
        is_ours = rule_optimizer(self._optimizer) or self.owners()
        return [
            (
                group.get("rule", self._rule) if is_ours else self._rule,
                _options_of(group),
                [p if torch.is_tensor(p) else None for p in group["params"]],
            )
            for group in self._optimizer.param_groups
        ]

    def extra(self) -> _Dict | None:
        """What the state dict has besides groups and parameters' states."""
        return None

    def has_new_gradients(self) -> bool:
        ours = rule_optimizer(self._optimizer)
        return ours is not None and ours._mirror.has_new_gradients()

    def own_indices(self) -> list[int]:
        """The parameters whose saved states `prepare` needs."""
        return []

    def core(self) -> _optim.Core | None:
        """The C++ optimizer, if that has the state."""
        return None

    def owners(self) -> _rpc.Owners | None:
        """The remote optimizers, if they have the state."""
        return None

    def staged_owners(self) -> _rpc.Owners | None:
        """Those that `prepare` has made to replace them."""
        return None


class _Plain(Adapter):
    """Uses the state dict of `inner`, which may have only some parameters."""

    def __init__(self, optimizer: Any, inner: torch.optim.Optimizer) -> None:
        super().__init__(optimizer, _rule_of(type(inner)))
        self._inner = inner

    def own_indices(self) -> list[int]:
        index = {id(p): i for i, p in enumerate(params_of(self._optimizer))}
        return [index[id(param)] for param in params_of(self._inner)]

    def states(self) -> list[_Dict | None]:
        """By parameter, with None for those of other ranks."""
        packed = self._inner.state_dict()["state"]
        states: list[_Dict | None] = [None] * len(params_of(self._optimizer))
        for key, index in enumerate(self.own_indices()):
            states[index] = packed.get(key, {})
        return states

    def extra(self) -> _Dict | None:
        extra = dict(self._inner.state_dict())
        del extra["param_groups"]
        states = extra.pop("state").items()
        if shared := {k: v for k, v in states if not isinstance(k, int)}:
            extra["state"] = shared
        return extra or None

    def prepare(
        self, options: list[_Dict], states: list[Any], extra: _Dict | None
    ) -> _Change:
        present = [_options_of(group) for group in self._optimizer.param_groups]
        before = self._state_dict(present, self.states(), self.extra() or {})
        groups = list(map(_with_options, present, options))
        params = iter(zip(params_of(self._optimizer), states, strict=True))
        for group, old, live in zip(
            groups, present, self._optimizer.param_groups, strict=True
        ):
            own = [next(params) for _ in live["params"]]
            for param, state in own:
                group |= (state or {}).pop(GROUP_CHANGES, {})
                self._adapt(state or {}, param)
            if not isinstance(self._inner, optim.Optimizer):
                _drop_costeps_options(group, old)
        extra = (self.extra() or {}) | (extra or {})
        after = self._state_dict(groups, states, extra)
        load = self._inner.load_state_dict
        return lambda: load(after), lambda: load(before)

    def _adapt(self, state: _Dict, param: torch.Tensor) -> None:
        if isinstance(self._inner, optim.Optimizer):
            return
        state.pop("master_weight", None)  # which would go stale
        if any(getattr(x, "dtype", None) == torch.int8 for x in state.values()):
            _optim.decode_state(self._rule, state, param.shape)
        # PyTorch's fused kernels take the state to be laid out like `param`.
        for name, item in state.items():
            if type(item) is torch.Tensor and item.shape == param.shape:
                like = torch.empty_like(param, dtype=item.dtype, device="cpu")
                if like.stride() != item.stride():
                    state[name] = like.copy_(item)

    def _state_dict(
        self, options: list[_Dict], states: list[Any], extra: _Dict
    ) -> _Dict:
        own = enumerate(states[index] for index in self.own_indices())
        state = {key: each for key, each in own if each}
        packed = self._inner.state_dict()["param_groups"]
        groups = [
            new | {name: old[name] for name in _PARAMS if name in old}
            for new, old in zip(options, packed, strict=True)
        ]
        state |= extra.get("state", {})
        return extra | {"state": state, "param_groups": groups}


class _Placed(Adapter):
    """A costep optimizer whose state is with its placement."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        super().__init__(optimizer, optimizer._rule)

    def core(self) -> _optim.Core:
        core: _optim.Core = self._optimizer._mirror.core(self._optimizer)
        return core

    def prepare(self, options: list[_Dict], *_: object) -> _Change:
        before = [dict(group) for group in self._optimizer.param_groups]
        after = list(map(_with_options, before, options))
        return lambda: self._set_groups(after), lambda: self._set_groups(before)

    def _set_groups(self, groups: list[_Dict]) -> None:
        for live, group in zip(
            self._optimizer.param_groups, groups, strict=True
        ):
            live.clear()
            live.update(group)
        self.core()  # brings the dicts and the core together


class _Remote(Adapter):
    """Loads into new optimizers on the owners, and then switches to those."""

    def __init__(self, optimizer: optim.DistributedOptimizer) -> None:
        super().__init__(optimizer, _rule_of(optimizer._rule.kind))
        self._staged: Any = None

    def owners(self) -> _rpc.Owners:
        owners: _rpc.Owners = self._optimizer._owners
        return owners

    def staged_owners(self) -> _rpc.Owners:
        owners: _rpc.Owners = self._staged._owners
        return owners

    def prepare(self, options: list[_Dict], *_: object) -> _Change:
        live = vars(self._optimizer)
        self._staged = object.__new__(type(self._optimizer))
        vars(self._staged).update(live)
        groups = list(map(_with_options, live["param_groups"], options))
        self._staged._install(groups, [])
        before = dict(live)
        return lambda: live.update(vars(self._staged)), lambda: live.update(
            before
        )

"""An optimizer for parameters that live on other workers."""

import pickle
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import StateDict

from costep import _optim, _rpc
from costep._errors import UsageError
from costep.optim._functional import as_functional_optim, native_twin_of
from costep.optim._loading import check_group_sizes, with_kept_options
from costep.optim._optimizer import own_defaults
from costep.rpc import RRef
from costep.rpc._python_optimizer import pack_state, unpack_state

_Group = dict[str, Any]

# An owner keeps the options that it is not sent.
_UNSET = {
    "master_weights": False,
    "state_dtype": "",
    "stochastic_rounding": False,
}


class _NativeRule:
    """Speaks for a class that has a costep rule, which owners run in C++."""

    def __init__(self, twin: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.defaults = as_functional_optim(twin, *args, **kwargs).defaults
        self.kind = twin
        self._rule = twin._rule

    def settings(self, group: _Group) -> tuple[str, _Group, bytes]:
        if group.get("differentiable"):
            raise UsageError("remote updates cannot be differentiable")
        rule, options = _optim.options_of(self._rule, group | {"params": []})
        return rule, _UNSET | options, b""

    def loaded(self, old: _Group, saved: _Group) -> _Group:
        return with_kept_options(old, saved, self._rule)

    @staticmethod
    def pack(state: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {
            name: torch.as_tensor(value, device="cpu")
            for name, value in state.items()
            if value is not None
        }

    unpack = dict


class _PythonRule:
    """Speaks for any other class, which owners run in Python."""

    def __init__(self, cls: type, args: Any, kwargs: dict[str, Any]) -> None:
        limit = kwargs.pop("max_grad_norm", None)
        self.defaults = {} if limit is None else {"max_grad_norm": limit}
        self.kind = cls
        self._call = cls, args, kwargs

    def settings(self, group: _Group) -> tuple[str, _Group, bytes]:
        options = {k: v for k, v in group.items() if k != "params"}
        limit = options.pop("max_grad_norm", None)
        return "", _clipping(group), pickle.dumps((self._call, options, limit))

    def loaded(self, old: _Group, saved: _Group) -> _Group:
        return saved

    pack = staticmethod(pack_state)
    unpack = staticmethod(unpack_state)


def _clipping(group: _Group) -> _Group:
    limit = group.get("max_grad_norm")
    if limit is None:
        return {}
    if not limit > 0:
        raise UsageError(f"max_grad_norm must be above 0, but is {limit}")
    return {"max_grad_norm": float(limit)}


class DistributedOptimizer(torch.optim.Optimizer):
    """Updates parameters on the workers that own them.

    It makes an `optimizer_class(params, *args, **kwargs)` on each owner of the
    references in `params_rref`, which may also be a list of parameter groups.
    A costep class, or a `torch.optim` class that has a costep twin, steps in
    C++ without the GIL. Schedulers work as usual, and the option
    `max_grad_norm` clips by the norm over all owners.

    Several trainers may each have one for the same parameters. Their updates of
    a parameter exclude each other and the calls that run in a context, and a
    backward pass sees the weights that its forward pass saw. `hogwild` drops
    those guarantees for speed. Either way the trainers interleave, so a
    gradient may be stale when it is applied.

    Options reach the owners with the next step. Loading a state, adding a
    group, and turning clipping on or off make the owners' optimizers anew, from
    `state` and `param_groups`. Under `hogwild`, a class that runs in Python
    still takes turns with other updates, and can make a concurrent forward pass
    raise.

    >>> from costep import autograd, rpc
    >>> rpc.init_rpc("alone")
    >>> weight = rpc.remote("alone", torch.ones, (2,), {"requires_grad": True})
    >>> optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=0.25)
    >>> with autograd.context() as context_id:
    ...     autograd.backward(context_id, [weight.to_here().sum()])
    ...     optimizer.step(context_id)
    >>> weight.to_here().tolist()
    [0.75, 0.75]
    >>> rpc.shutdown()

    Attributes:
        grad_norm: The norm before clipping in the last step, or None.
    """

    grad_norm: float | None = None

    def __init__(
        self,
        optimizer_class: type,
        params_rref: Iterable[RRef[Any]] | Iterable[_Group],
        *args: Any,
        hogwild: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(optimizer_class, type):
            raise TypeError(
                "expected a class, such as torch.optim.SGD, but got an object "
                f"of type {type(optimizer_class).__name__}"
            )
        twin = native_twin_of(optimizer_class)
        self._rule: _NativeRule | _PythonRule = (
            _NativeRule(twin, args, kwargs)
            if twin
            else _PythonRule(optimizer_class, args, kwargs)
        )
        self._hogwild = bool(hogwild)
        super().__init__(params_rref, self._rule.defaults)  # type: ignore[arg-type]
        self._install(self.param_groups, [])

    def _install(
        self, groups: list[_Group], states: list[dict[str, torch.Tensor]]
    ) -> None:
        """Makes new optimizers on the owners. The old stay if that fails."""
        params = [group["params"] for group in groups]
        settings = [self._rule.settings(group) for group in groups]
        self._owners = _rpc.Owners((params, settings, states, self._hogwild))
        self._clipped = ["max_grad_norm" in each[1] for each in settings]
        if pickled := self._owners.defaults():
            self.defaults = pickle.loads(pickled) | self.defaults
        for group in groups:
            group |= self.defaults | group
        self.param_groups = groups

    def add_param_group(self, param_group: _Group) -> None:
        """Add references, with options that replace the optimizer's own."""
        params = param_group["params"]
        if isinstance(params, set):
            raise TypeError("parameters need an order, so a set will not do")
        params = [params] if isinstance(params, RRef) else list(params)
        for param in params:
            if not isinstance(param, RRef):
                raise TypeError(
                    "DistributedOptimizer takes RRefs to parameters, but got a "
                    f"{type(param).__name__}; wrap a local one as RRef(param)"
                )
        group = self.defaults | param_group | {"params": params}
        if isinstance(self._rule, _NativeRule):
            group |= own_defaults(param_group, self.defaults)
        if hasattr(self, "_owners"):
            states = self._owners.state() + [{}] * len(params)
            self._install([*self.param_groups, group], states)
        else:
            self.param_groups.append(group)

    def step(self, context_id: int) -> None:  # type: ignore[override]
        """Update each parameter that has a gradient in the context.

        All owners step at once. If some fail, the error names each of them, and
        the others have still stepped.

        It warns if no owner has a gradient.
        """
        settings = [self._rule.settings(group) for group in self.param_groups]
        if self._clipped != ["max_grad_norm" in each[1] for each in settings]:
            self._install(self.param_groups, self._owners.state())
        self.grad_norm = self._owners.step(context_id, settings)

    def zero_grad(
        self, set_to_none: bool = True, *, context_id: int | None = None
    ) -> None:
        """Drop the parameters' gradients from a context.

        By default that is this thread's, if it has one. A new context has no
        gradients, so the usual loop does not need this.
        """
        if context_id is None:
            context_id = _rpc.current_context()
        if context_id is not None:
            self._owners.zero_grad(context_id)

    def state_dict(self) -> StateDict:
        """A copy of the state, as a local optimizer would have it."""
        packed = self._owners.state()
        states = enumerate(map(self._rule.unpack, packed))
        groups, count = [], 0
        for group in self.param_groups:
            first, count = count, count + len(group["params"])
            own = unpack_state(packed[first], "group") if count > first else {}
            groups.append(group | own | {"params": list(range(first, count))})
        state = {index: each for index, each in states if each}
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a state, of this or of a local optimizer, on all owners or none.

        The saved options win.
        """
        saved = state_dict["param_groups"]
        check_group_sizes(self, state_dict)
        groups = [
            old | self._rule.loaded(old, new) | {"params": old["params"]}
            for old, new in zip(self.param_groups, saved, strict=True)
        ]
        keys = [key for group in saved for key in group["params"]]
        states = [state_dict["state"].get(key, {}) for key in keys]
        self._install(groups, [self._rule.pack(state) for state in states])

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a DistributedOptimizer cannot be pickled; save its state_dict(), "
            "or make one on each trainer"
        )

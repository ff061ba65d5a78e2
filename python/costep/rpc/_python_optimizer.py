"""An owner's optimizer of a class for which costep has no rule."""

import copy
import pickle
from typing import Any

import torch

# A parameter's state travels as named tensors, and may be any object here.
_PackedState = dict[str, torch.Tensor]

# In a checkpoint, the key in a parameter's state of what its owner's optimizer
# has changed in its group.
GROUP_CHANGES = "group_changes"


def pack_state(state: dict[str, Any], key: str = "state") -> _PackedState:
    data = bytearray(pickle.dumps(state))
    return {key: torch.frombuffer(data, dtype=torch.uint8)}


def unpack_state(packed: _PackedState, key: str = "state") -> dict[str, Any]:
    """Under "group" is what the optimizer changed in the parameter's group."""
    if key not in packed:
        return {}
    data = bytearray(packed[key].numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(packed[key])
    state: dict[str, Any] = pickle.loads(data)
    return state


class PythonOptimizer:
    """The compiled module calls this, one method at a time.

    Each of `settings` is the pickle of the constructor's call, a group's
    options and its `max_grad_norm`.
    """

    def __init__(
        self,
        groups: list[list[torch.Tensor]],
        settings: list[bytes],
        states: list[_PackedState],
    ) -> None:
        self._groups = groups
        self._params = [param for group in groups for param in group]
        self._settings = [pickle.loads(each) for each in settings]
        cls, args, kwargs = self._settings[0][0]
        given = [
            {**options, "params": params}
            for params, (_, options, _) in zip(
                groups, self._settings, strict=True
            )
        ]
        # Not every class takes groups, so one without options goes as a list.
        is_plain = len(given) == 1 and len(given[0]) == 1
        self._optimizer = cls(groups[0] if is_plain else given, *args, **kwargs)
        # The options as they would be if the optimizer changed none.
        self._given = copy.deepcopy(self._options())
        if states:
            self.import_state(
                [
                    unpack_state(packed)
                    | {GROUP_CHANGES: unpack_state(packed, "group")}
                    for packed in states
                ]
            )

    def _options(self) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in group.items() if name != "params"}
            for group in self._optimizer.param_groups
        ]

    def defaults(self) -> bytes:
        return pickle.dumps(self._optimizer.defaults)

    def configure(self, settings: list[bytes]) -> list[float | None]:
        """Takes the new options, and returns each parameter's clipping norm."""
        limits = []
        for i, pickled in enumerate(settings):
            known = self._given[i] | self._settings[i][1]
            self._settings[i] = _, options, limit = pickle.loads(pickled)
            # What the optimizer itself has changed in its group must stay.
            changes = _changes(known, options)
            self._optimizer.param_groups[i] |= changes
            self._given[i] |= copy.deepcopy(changes)
            limits += [limit] * len(self._groups[i])
        return limits

    def apply(self, grads: list[torch.Tensor | None]) -> None:
        before = [param.grad for param in self._params]
        try:
            for param, grad in zip(self._params, grads, strict=True):
                param.grad = grad
            self._optimizer.step()
        finally:
            for param, grad in zip(self._params, before, strict=True):
                param.grad = grad

    def state(self) -> list[_PackedState]:
        return [
            pack_state(state) | pack_state(own, "group")
            for state, own in self._states()
        ]

    def export_state(self) -> list[dict[str, Any]]:
        return [
            copy.deepcopy(state | {GROUP_CHANGES: own} if own else state)
            for state, own in self._states()
        ]

    def import_state(self, states: list[dict[str, Any]]) -> None:
        changes = [state.pop(GROUP_CHANGES, {}) for state in states]
        saved = self._optimizer.state_dict()
        saved["state"] |= {i: state for i, state in enumerate(states) if state}
        self._optimizer.load_state_dict(saved)
        homes = (i for i, group in enumerate(self._groups) for _ in group)
        for i, own in zip(homes, changes, strict=True):
            self._optimizer.param_groups[i] |= own

    def _states(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Each parameter's state, and the optimizer's changes to its group."""
        saved = self._optimizer.state_dict()["state"]
        states: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for params, given, options in zip(
            self._groups, self._given, self._options(), strict=True
        ):
            own = _changes(given, options)
            for _ in params:
                states.append((saved.get(len(states), {}), own))
        return states


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in new.items() if k not in old or _differ(old[k], v)}


def _differ(old: object, new: object) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return not torch.equal(old, new)
    return bool(old != new)

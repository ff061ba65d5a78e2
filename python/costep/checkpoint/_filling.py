"""Puts saved data into the objects and the types that a job already has."""

import contextlib
import copy
import enum
import sys
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from costep._dtensor import cut_like, is_dtensor, local
from costep._errors import CheckpointError
from costep._per_rank import PerRank

_T = TypeVar("_T")


class Claims:
    """Says which entry of a load may fill each tensor and container.

    What is part of an object's state belongs to that object, and anything else
    to the first entry that asks.
    """

    def __init__(self) -> None:
        self._unvisited: list[Any] = []
        # The objects are kept, lest others get their addresses.
        self._reserved: dict[Hashable, Any] = {}
        self._owners: dict[Hashable, tuple[object, Any]] = {}

    def reserving(self, get: Callable[[], _T]) -> Callable[[], _T]:
        """`get`, whose results no entry of plain data may fill."""

        def reserve() -> _T:
            state = get()
            self._unvisited.append(state)
            return state

        return reserve

    def grants(self, item: Any, entry: object) -> bool:
        while self._unvisited:
            self._visit(self._unvisited.pop())
        if _memory_of(item) in self._reserved:
            return False
        return (
            self._owners.setdefault(_view_of(item), (entry, item))[0] is entry
        )

    def _visit(self, item: Any) -> None:
        if isinstance(item, PerRank):
            self._unvisited.append(item.value)
        elif isinstance(item, torch.Tensor):
            self._reserved[_memory_of(item)] = item
        elif (
            isinstance(item, dict | list | tuple | deque)
            and id(item) not in self._reserved
        ):
            self._reserved[id(item)] = item
            self._unvisited += item.values() if isinstance(item, dict) else item


def _has_memory(item: Any) -> bool:
    return (
        type(item) in (torch.Tensor, torch.nn.Parameter)
        and item.layout == torch.strided
        and item.data_ptr() != 0
    )


def _memory_of(item: Any) -> Hashable:
    """A key that all views of a tensor share."""
    if not _has_memory(item):
        return id(item)
    return item.device, item.untyped_storage().data_ptr()


def _view_of(item: Any) -> Hashable:
    """A key that the tensors over the same elements share."""
    if not _has_memory(item):
        return id(item)
    return item.device, item.data_ptr(), item.shape, item.stride()


def retyped(present: Any, saved: Any) -> Any:
    """`saved`, in the types and on the devices of `present`."""
    return _Merger(shares=False).merge(present, saved)


def refiller(claims: Claims) -> Callable[[Any, Any], Any]:
    """The same for one entry, in its very tensors, lists and dicts."""
    entry = object()
    calls = 0

    def refilled(present: Any, saved: Any) -> Any:
        nonlocal calls
        calls += 1  # the second undoes the load, and may have to drop keys
        filler = _Filler(lambda item: claims.grants(item, entry), calls == 1)
        return filler.merge(present, saved)

    return refilled


class _Merger:
    """Changes nothing. If it `shares`, what is right already is not copied."""

    def __init__(self, shares: bool) -> None:
        self._shares = shares

    def merge(self, present: Any, saved: Any) -> Any:
        if isinstance(present, PerRank):
            present = present.value
        if isinstance(present, dict) and isinstance(saved, dict):
            return self._merge_dict(present, saved)
        if isinstance(present, tuple) and isinstance(saved, list | tuple):
            items = self._items(present, saved)
            is_named = hasattr(present, "_make") and len(present) == len(items)
            return present._make(items) if is_named else type(saved)(items)  # type: ignore[attr-defined]
        if isinstance(present, list | deque) and isinstance(
            saved, list | tuple
        ):
            return self._merge_list(present, saved)
        if isinstance(present, torch.Tensor) and torch.is_tensor(saved):
            is_whole = is_dtensor(present) and not is_dtensor(saved)
            if is_whole and present.shape == saved.shape:
                saved = cut_like(present, saved)
            return self._merge_tensor(present, saved)
        return _in_type_of(present, saved)

    def _items(self, present: Any, saved: Any) -> list[Any]:
        olds = iter(present)
        return [self.merge(next(olds, None), item) for item in saved]

    def _members(self, present: Any, saved: Any) -> dict[Any, Any]:
        return {key: self.merge(present.get(key), saved[key]) for key in saved}

    def _merge_dict(self, present: Any, saved: Any) -> Any:
        new = self._members(present, saved)
        if (
            self._shares
            and present.keys() == new.keys()
            and all(_is_same(present[key], new[key]) for key in new)
        ):
            return present
        return _with_contents(copy.copy(present), new)

    def _merge_list(self, present: Any, saved: Any) -> Any:
        new = self._items(present, saved)
        if (
            self._shares
            and len(present) == len(new)
            and all(map(_is_same, present, new))
        ):
            return present
        return _with_contents(copy.copy(present), new)

    def _merge_tensor(self, present: torch.Tensor, saved: torch.Tensor) -> Any:
        if self._shares and torch.equal(
            local(present).cpu(), local(saved).cpu()
        ):
            return present
        return saved.to(present.device)


class _Filler(_Merger):
    """Fills what it is granted, and changes nothing within anything else."""

    def __init__(self, grants: Callable[[Any], bool], is_strict: bool) -> None:
        super().__init__(shares=True)
        self._grants = grants
        self._is_strict = is_strict
        self._used: dict[Hashable, Any] = {}

    def merge(self, present: Any, saved: Any) -> Any:
        if isinstance(present, PerRank):
            present = present.value
        if isinstance(present, torch.Tensor | dict | list | deque):
            key = _view_of(present)  # what stands in twice serves once
            if key in self._used or not self._grants(present):
                return _Merger(shares=True).merge(present, saved)
            self._used[key] = present
        return super().merge(present, saved)

    def _merge_dict(self, present: Any, saved: Any) -> Any:
        for key, item in present.items():
            if self._is_strict and key not in saved and torch.is_tensor(item):
                raise CheckpointError(
                    f"the checkpoint has nothing for the tensor {key!r}; load "
                    "a model itself rather than its state dict, or put an "
                    "empty dict to take any keys"
                )
        return _with_contents(present, self._members(present, saved))

    def _merge_list(self, present: Any, saved: Any) -> Any:
        return _with_contents(present, self._items(present, saved))

    def _merge_tensor(self, present: torch.Tensor, saved: torch.Tensor) -> Any:
        if (present.shape, present.dtype) != (saved.shape, saved.dtype):
            raise CheckpointError(
                f"a tensor is {present.dtype}{list(present.shape)} here, but "
                f"{saved.dtype}{list(saved.shape)} in the checkpoint; put None "
                "in its place to load any tensor"
            )
        with torch.no_grad():
            return present.copy_(saved)


def _with_contents(container: Any, new: list[Any] | dict[Any, Any]) -> Any:
    container.clear()
    if isinstance(new, list):
        container.extend(new)
    else:
        for key, item in new.items():  # Counter.update would add them
            container[key] = item
    return container


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (
        isinstance(old, int | float | str | bytes)
        and type(old) is type(new)
        and old == new
    )


def _in_type_of(present: Any, saved: Any) -> Any:
    """Brings back a type that is saved as a plainer one, if it fits `saved`."""
    if isinstance(present, frozenset) and isinstance(saved, set):
        return frozenset(saved)
    numpy = sys.modules.get("numpy")
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(present, enum.Enum) and isinstance(present, type(saved)):
            return type(present)(saved)
        if (
            numpy
            and isinstance(present, numpy.number | numpy.bool_)
            and type(present.item()) is type(saved)
        ):
            with numpy.errstate(over="ignore"):
                converted = type(present)(saved)
            if repr(converted.item()) == repr(saved):
                return converted
    return saved

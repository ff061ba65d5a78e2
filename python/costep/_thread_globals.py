"""Gives each thread rank its own view of PyTorch's process-wide state.

While any thread world runs, torch.distributed's table of groups and
torch.random's generator are replaced by proxies. A proxy shows a thread rank
its own object, and every other thread the original.

`random` and `numpy.random` stay shared. Dynamo knows their functions by
identity, and SciPy draws from NumPy's generator without them, so a proxy would
give wrong results.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from costep import _comm, _torch_private


class _World:
    """An empty table of groups, with the fields of PyTorch's."""

    def __init__(self) -> None:
        self.default_pg: Any = None
        self.group_count = 0
        self.comms: list[Any] = []
        self.pg_map: dict[Any, Any] = {}
        self.pg_names: dict[Any, Any] = {}
        self.pg_group_ranks: dict[Any, Any] = {}
        self.pg_backend_config: dict[Any, Any] = {}
        self.pg_coalesce_state: dict[Any, Any] = {}
        self.pg_flight_recorder_hooks: dict[Any, Any] = {}
        self.pg_to_tag: dict[Any, Any] = {}
        self.tags_to_pg: dict[Any, Any] = {}

    pg_config_info = _torch_private.World.pg_config_info


@dataclass
class ThreadRank:
    """What one thread rank has for itself."""

    shared: _comm.ThreadWorld
    world: _World = field(default_factory=_World)


class _Local(threading.local):
    """A thread that a rank starts sees that rank's groups."""

    def __init__(self) -> None:
        self.rank = getattr(threading.current_thread(), "_costep_rank", None)
        if self.rank:
            self.world = self.rank.world


_local = _Local()
_lock = threading.Lock()
_users = 0
_undo = ExitStack()


def current_rank() -> ThreadRank | None:
    return _local.rank


def become(rank: ThreadRank, generator: torch.Generator) -> None:
    """Makes the calling thread `rank`, for the rest of its life."""
    _local.rank = rank
    _local.world = rank.world
    _local.generator = generator


def _proxy(original: object, name: str) -> object:
    """Forwards to the thread rank's attribute `name`, or else to `original`."""
    setattr(_Local, name, original)  # what a thread without its own sees

    class Proxy:
        _thread = _local

        def __getattr__(self, attribute: str) -> Any:
            return getattr(getattr(_local, name), attribute)

        def __setattr__(self, attribute: str, value: object) -> None:
            setattr(getattr(_local, name), attribute, value)

    # These run no Python code, since each collective reads several.
    known = [each for each in dir(original) if not each.startswith("__")]
    forwards = {
        attribute: property(attrgetter(f"_thread.{name}.{attribute}"))
        for attribute in (*known, "__class__", "__reduce_ex__")
    }
    return type("Proxy", (Proxy,), forwards)()


def _replace(module: object, name: str, make: Callable[[Any], object]) -> None:
    original = getattr(module, name)
    _undo.callback(setattr, module, name, original)
    setattr(module, name, make(original))


def _passing_on_rank(start: Callable[[threading.Thread], None]) -> object:
    def start_as_rank(thread: threading.Thread) -> None:
        vars(thread)["_costep_rank"] = current_rank()
        start(thread)

    return start_as_rank


def _install() -> None:
    # Its default is the process's generator, where None means the thread's.
    _replace(torch.utils.data.random_split, "__defaults__", lambda _: (None,))
    _torch_private.let_operators_ignore("TESTING_ONLY_GenericMode")
    _replace(threading.Thread, "start", _passing_on_rank)
    _undo.callback(_torch_private.reinstate_default_group)
    _replace(c10d, _torch_private.WORLD, lambda old: _proxy(old, "world"))
    _replace(
        torch.random, "default_generator", lambda old: _proxy(old, "generator")
    )
    # Every rank's init_process_group overwrites these.
    for name in _torch_private.DEFAULT_GROUP_GLOBALS:
        _replace(c10d, name, lambda old: old)
    _replace(sys, "excepthook", lambda old: old)
    # Makes c10d look up groups by name in a table of the thread's own.
    _torch_private.isolate_threads(True)
    _undo.callback(_torch_private.isolate_threads, False)


@contextmanager
def installed() -> Iterator[None]:
    """Keeps the proxies in place. Worlds may overlap in time."""
    global _users
    try:
        with _lock:
            _users += 1
            if _users == 1:
                _install()
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()

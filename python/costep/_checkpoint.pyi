from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias

from torch import Tensor
from torch.distributed import Store

from costep._comm import Group

class Part: ...

class SaveFuture:
    def result(self) -> None: ...
    def peek(self) -> None: ...

class Change:
    def finish(self, applies: bool, /) -> None: ...

_Entries: TypeAlias = list[tuple[str, Part]]
_Step: TypeAlias = Callable[[], object]

def dict_part(entries: _Entries, may_wrap: bool, /) -> Part: ...
def list_part(parts: list[Part], /) -> Part: ...
def per_rank_part(part: Part, on_resize: str, /) -> Part: ...
def random_part(part: Part, /) -> Part: ...
def value_part(
    path: str,
    get: Callable[[], Any],
    set: Callable[[Any], object],
    is_stateful: bool,
    layouts: Callable[[], Any] | None,
    /,
) -> Part: ...
def model_part(
    path: str,
    get: Callable[[], tuple[dict[str, Any], set[str]]],
    set: Callable[[dict[str, Any]], object],
    /,
) -> Part: ...
def optimizer_part(adapter: object, /) -> Part: ...
def remote_part(
    save: Callable[[str], str],
    prepare: Callable[[str], tuple[_Step, _Step]],
    /,
) -> Part: ...
def serve_save(part: Part, request: str, /) -> str: ...
def serve_load(part: Part, request: str, /) -> Change: ...
def save(
    entries: Callable[[], _Entries], directory: bytes, group: Group | None, /
) -> None: ...
def async_save(
    entries: Callable[[], _Entries], directory: bytes, group: Group | None, /
) -> SaveFuture: ...
def end_background_saves() -> None: ...
def load(
    entries: Callable[[], _Entries], directory: bytes, group: Group | None, /
) -> None: ...
def read(
    directory: bytes, names: list[str] | None, rank: int | None, /
) -> dict[str, Any]: ...
def exists(directory: bytes, /) -> bool: ...
def run_elastic(
    program: object,
    steps: int,
    min_ranks: int,
    directory: bytes | None,
    save_every: timedelta | float,
    snapshot_every: int | None,
    copies: int,
    silence: timedelta | float,
    patience: timedelta | float,
    timeout: timedelta | float,
    store: Store | None,
    /,
) -> bool: ...

class Batches:
    def __init__(
        self, samples: int, batch_size: int, shuffle: bool, seed: int, /
    ) -> None: ...
    def steps_per_pass(self) -> int: ...
    def share(
        self, index: int, rank: int, size: int, /
    ) -> tuple[Tensor, float]: ...

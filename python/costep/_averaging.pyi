from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed import Work

from costep._comm import Group
from costep._optim import Core

class Averager:
    step: int
    def is_due(self) -> bool: ...
    def average_parameters(
        self, params: list[Tensor], extras: dict[str, Tensor] | None, /
    ) -> None: ...
    def synchronize(
        self, params: list[Tensor], extras: dict[str, Tensor] | None, /
    ) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...

class HookState:
    iter: int
    def __init__(
        self,
        group: Group,
        subgroup: Group | None,
        start_iter: int,
        allreduce: bool,
        /,
    ) -> None: ...
    def check_warmup(self, warmup_steps: int, /) -> None: ...
    def start_bucket(
        self, group: Group, buffer: Tensor, is_last: bool, /
    ) -> Work | None: ...

def average_parameters(
    params: list[Tensor], group: Group, extras: dict[str, Tensor] | None, /
) -> None: ...
def require_local_update(core: Core, /) -> None: ...
def default_outer_options(compression: int, /) -> dict[str, Any]: ...
def reset_diloco(averager: Averager, /) -> None: ...
def periodic(period: int, warmup_steps: int, group: Group, /) -> Averager: ...
def hierarchical(
    sizes: dict[int, int], warmup_steps: int, group: Group, /
) -> Averager: ...
def diloco(
    period: int,
    warmup_steps: int,
    group: Group,
    outer: Core,
    fragments: int,
    delay: int,
    keep_local: float,
    compression: int,
    density: float,
    error_decay: float,
    /,
) -> Averager: ...
def average_exactly(
    core: Core,
    with_moments: bool,
    average: Callable[[list[Tensor], dict[str, Tensor]], object],
    /,
) -> None: ...

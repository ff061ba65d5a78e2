"""The averagers that run in C++."""

import operator
from collections.abc import Mapping
from typing import Any, Literal

import torch.distributed as dist

from costep import _averaging, _groups
from costep._averaged_shards import Shards, divided, undivided
from costep._dtensor import is_dtensor
from costep._errors import UsageError
from costep._model_averager import Extras, ModelAverager, Params, flatten
from costep.averaging._loads import LoadWatch
from costep.optim._classic import SGD
from costep.optim._functional import require_twin

_COMPRESSIONS = (None, "bfloat16", "int8", "sparse")  # as in the C++ enum


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be an integer, but is {value!r}"
        ) from None


class _NativeAverager(ModelAverager):
    _native: _averaging.Averager

    def __init__(self, warmup_steps: int, process_group: Any) -> None:
        self.process_group = _groups.process_group(process_group)
        self._group = _groups.native(process_group)
        self._shards = Shards(process_group)
        self._warmup_steps = integer("warmup_steps", warmup_steps)

    @property
    def warmup_steps(self) -> int:
        return self._warmup_steps

    @property
    def step(self) -> int:
        return self._native.step

    @step.setter
    def step(self, step: int) -> None:
        self._native.step = integer("step", step)

    def is_due(self) -> bool:
        """Whether the next `average_parameters` averages.

        Override it to change the schedule. If yours asks for an extra
        averaging, that one is a plain mean over all ranks. It may be called
        more than once a step.
        """
        return self._native.is_due()

    def average_parameters(self, params: Params, extras: Extras = None) -> None:
        """Count a step, and average if it is due.

        Call it once after each optimizer step, with the parameters or their
        groups, unless a `PostLocalSGDOptimizer` does.
        """
        if not self.is_due():
            self._native.step += 1
        elif self._native.is_due():
            self._native.average_parameters(
                *self._shards.of(flatten(params), extras)
            )
        else:
            self._native.synchronize(*self._shards.of(flatten(params), extras))
            self._native.step += 1

    def synchronize(self, params: Params, extras: Extras = None) -> None:
        self._native.synchronize(*self._shards.of(flatten(params), extras))

    def state_dict(self) -> dict[str, Any]:
        return self._native.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._native.load_state_dict(dict(state_dict))


class _PeriodicAverager(_NativeAverager):
    _period: int

    @property
    def period(self) -> int:
        return self._period


class PeriodicModelAverager(_PeriodicAverager):
    """Averages after step `warmup_steps`, from 0, and then every `period`.

    Every rank constructs it, with the same schedule.
    """

    def __init__(
        self,
        period: int,
        warmup_steps: int = 0,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(warmup_steps, process_group)
        self._period = integer("period", period)
        self._native = _averaging.periodic(
            self.period, self.warmup_steps, self._group
        )


class HierarchicalModelAverager(_NativeAverager):
    """Averages small groups of consecutive ranks often, and large ones seldom.

    From step `warmup_steps` on, the longest period that divides a step's number
    says which. With `{2: 4, 8: 16}`, fours average every other step, and all 16
    ranks every eighth. Each size must divide the next.
    """

    def __init__(
        self,
        period_group_size_dict: Mapping[int, int] | None = None,
        warmup_steps: int = 0,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(warmup_steps, process_group)
        sizes = {
            integer("a period", period): integer("a group size", size)
            for period, size in dict(period_group_size_dict or {}).items()
        }
        self._native = _averaging.hierarchical(
            sizes, self.warmup_steps, self._group
        )


class DiLoCoAverager(_PeriodicAverager):
    """Moves global weights with an outer optimizer, by the ranks' mean change.

    The schedule is `PeriodicModelAverager`'s. A parameter's first averaging is
    a plain one, which sets its global weights.

    Args:
        outer_class: A costep optimizer class, or its twin in `torch.optim`. By
            default, SGD at rate 0.7 with Nesterov momentum 0.9, and for
            sparse compression plain SGD at rate 2.
        outer_options: The arguments of `outer_class`, or changes to the
            default's.
        fragments: Cuts the parameters into this many runs of about equal size,
            which take their turns at even intervals through the period.
        delay: The steps for which an exchange runs beside training.
        keep_local: After a delay, the share of a rank's own weights in its new
            ones.
        compression: How changes travel. What it loses is added to the next
            exchange. "sparse" sends the largest few of each 4096 values, in 2
            bits each, as in SparseLoCo.
        density: The share of the values that "sparse" sends.
        error_decay: The share of the rest that it keeps for the next exchange.
    """

    def __init__(
        self,
        period: int,
        warmup_steps: int = 0,
        process_group: dist.ProcessGroup | None = None,
        *,
        outer_class: type | None = None,
        outer_options: Mapping[str, Any] | None = None,
        fragments: int = 1,
        delay: int = 0,
        keep_local: float = 0.5,
        compression: Literal["bfloat16", "int8", "sparse"] | None = None,
        density: float = 1 / 32,
        error_decay: float = 0.95,
    ) -> None:
        super().__init__(warmup_steps, process_group)
        if compression not in _COMPRESSIONS:
            raise UsageError(
                f"compression must be one of {_COMPRESSIONS}, "
                f"but is {compression!r}"
            )
        code = _COMPRESSIONS.index(compression)
        options = {} if outer_class else _averaging.default_outer_options(code)
        options.update(outer_options or {})
        for name in ("max_grad_norm", "state_dtype"):
            if options.get(name) is not None:
                raise UsageError(f"the outer optimizer cannot take {name}")
        outer = require_twin(outer_class or SGD)([{"params": []}], **options)
        self._period = integer("period", period)
        self._native = _averaging.diloco(
            self.period,
            self.warmup_steps,
            self._group,
            outer._mirror.core(outer),
            integer("fragments", fragments),
            integer("delay", delay),
            keep_local,
            code,
            density,
            error_decay,
        )
        self._loads = LoadWatch()
        self._layouts: list[Any] = []  # the parameters, where they are DTensors

    def _follow(self, params: list[Any]) -> None:
        """Learns how the outer state is divided."""
        was_whole = not self._layouts
        self._layouts = params if any(map(is_dtensor, params)) else []
        if was_whole and self._layouts:  # as a load may have left it
            self._load(self._native.state_dict())

    def _checkpoint_layouts(self) -> dict[str, Any]:
        return {"parameters": self._layouts}

    def average_parameters(self, params: Params, extras: Extras = None) -> None:
        """Count a step, and take the turns that are due."""
        self._notice_loads()
        if not self._loads.params or self.is_due():
            params = flatten(params)
            self._loads.follow(params)
            self._follow(params)
        super().average_parameters(params, extras)

    def reset(self) -> None:
        """Forget the global weights, the outer state and any pending change.

        The step is kept. A model's `load_state_dict` does this by itself. After
        setting weights in another way every rank calls it, since the outer rule
        would take the jump for progress and carry it on.
        """
        _averaging.reset_diloco(self._native)
        self._loads.clear()

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if self._loads.were_replaced():
            saved["parameters"] = []
        tracks = divided(saved["parameters"], self._layouts)
        return saved | {"parameters": tracks}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._load(dict(state_dict))
        self._loads.resumed()

    def _load(self, saved: dict[str, Any]) -> None:
        if tracks := saved.get("parameters"):
            saved["parameters"] = undivided(tracks, self._layouts)
        self._native.load_state_dict(saved)

    def _notice_loads(self) -> None:
        if self._loads.were_replaced():
            self.reset()
        self._loads.clear()

"""Distributed optimizers for PyTorch."""

# isort: off
from costep import _compatibility  # noqa: F401  (before any compiled module)

# isort: on
from costep import (
    _backend,
    autograd,
    averaging,
    checkpoint,
    elastic,
    functional,
    optim,
    rpc,
)
from costep._batch_norm import SyncBatchNorm
from costep._build import VERSION as __version__  # noqa: N811
from costep._data_parallel import DistributedDataParallel
from costep._errors import CommError, Error, UsageError
from costep._grad_scaler import GradScaler
from costep._measures import Counters, RankTimings, Timings, counters, timings
from costep._spawn import spawn

__all__ = [
    "CommError",
    "Counters",
    "DistributedDataParallel",
    "Error",
    "GradScaler",
    "RankTimings",
    "SyncBatchNorm",
    "Timings",
    "UsageError",
    "__version__",
    "autograd",
    "averaging",
    "checkpoint",
    "counters",
    "elastic",
    "functional",
    "optim",
    "rpc",
    "spawn",
    "timings",
]

_backend.register()

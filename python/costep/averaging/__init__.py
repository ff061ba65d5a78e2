"""Training with ranks that go their own way between averagings."""

from costep._model_averager import ModelAverager, average_parameters
from costep.averaging._averagers import (
    DiLoCoAverager,
    HierarchicalModelAverager,
    PeriodicModelAverager,
)
from costep.averaging._hook import PostLocalSGDState, post_localSGD_hook
from costep.averaging._setup import post_local_sgd

__all__ = [
    "DiLoCoAverager",
    "HierarchicalModelAverager",
    "ModelAverager",
    "PeriodicModelAverager",
    "PostLocalSGDState",
    "average_parameters",
    "post_localSGD_hook",
    "post_local_sgd",
]

"""Optimizers that drop in for `torch.optim`, with their rules in C++."""

from torch.optim import LBFGS

from costep.optim import lr_scheduler, swa_utils
from costep.optim._adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from costep.optim._classic import ASGD, SGD, Adadelta, Adagrad, RMSprop, Rprop
from costep.optim._distributed import DistributedOptimizer
from costep.optim._functional import as_functional_optim
from costep.optim._in_backward import (
    InBackwardHandle,
    apply_optimizer_in_backward,
)
from costep.optim._matrix import Adafactor, Muon, muon_groups
from costep.optim._optimizer import Optimizer
from costep.optim._post_local import PostLocalSGDOptimizer
from costep.optim._zero import ZeroRedundancyOptimizer

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "DistributedOptimizer",
    "InBackwardHandle",
    "Muon",
    "NAdam",
    "Optimizer",
    "PostLocalSGDOptimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "ZeroRedundancyOptimizer",
    "apply_optimizer_in_backward",
    "as_functional_optim",
    "lr_scheduler",
    "muon_groups",
    "swa_utils",
]

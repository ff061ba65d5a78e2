"""Batch normalisation over all ranks' batches."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from costep import _comm, _groups
from costep._torch_private import BatchNorm, disable_dynamo


class SyncBatchNorm(BatchNorm):
    """`torch.nn.SyncBatchNorm`, on any device.

    In training mode every rank calls it, with a batch of any size, even an
    empty one. In evaluation, or without a process group, it is an ordinary
    batch normalisation. The other arguments are those of `nn.BatchNorm1d`.

    >>> import costep
    >>> def work(rank):
    ...     return SyncBatchNorm(1, eps=0)(torch.tensor([[5.0 * rank]])).item()
    >>> costep.spawn(work, 2, threads=True)
    [-1.0, 1.0]
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            num_features,
            eps,
            momentum,
            affine,
            track_running_stats,
            device=device,
            dtype=dtype,
        )
        self.process_group = process_group

    def _check_input_dim(self, x: torch.Tensor) -> None:
        """Takes any that batch normalisation does."""

    @disable_dynamo
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not (self.training and dist.is_initialized()):
            return super().forward(x)
        tracked = (
            self.running_mean,
            self.running_var,
            self.num_batches_tracked,
        )
        return _comm.sync_batch_norm(
            x,
            [self.weight, self.bias]
            + [each if self.track_running_stats else None for each in tracked],
            self.momentum,
            self.eps,
            _groups.native(self.process_group),
        )

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: dist.ProcessGroup | None = None
    ) -> nn.Module:
        """Replace each batch normalisation in `module`, keeping its tensors."""
        if not isinstance(module, BatchNorm):
            for name, child in module.named_children():
                converted = cls.convert_sync_batchnorm(child, process_group)
                module.add_module(name, converted)
            return module
        norm = cls(
            module.num_features,
            module.eps,
            module.momentum,
            module.affine,
            module.track_running_stats,
            process_group or getattr(module, "process_group", None),
        )
        for name in ("weight", "bias", *dict(norm.named_buffers())):
            setattr(norm, name, getattr(module, name))
        return norm.train(module.training)

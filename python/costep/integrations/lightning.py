"""A strategy for PyTorch Lightning."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from costep._batch_norm import SyncBatchNorm
from costep._data_parallel import DistributedDataParallel
from costep.integrations._local_sgd import PostLocalSGD
from costep.integrations._shared import (
    Pairing,
    backend_for,
    become_twin,
    needs,
)
from costep.optim import PostLocalSGDOptimizer

with needs("lightning"):
    from lightning.pytorch.strategies import DDPStrategy

__all__ = ["Strategy"]


class Strategy(DDPStrategy):
    """`DDPStrategy`, with costep's back end, wrapper and optimizers.

    Pass it as `Trainer(strategy=Strategy())`. With `local_sgd`, the replicas
    are also averaged before each validation and checkpoint, and at the end.
    `sync_batchnorm=True` works on the CPU too.
    """

    def __init__(
        self, *args: Any, local_sgd: PostLocalSGD | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._pairing = Pairing(local_sgd)

    def _get_process_group_backend(self) -> str:
        return (
            self.process_group_backend
            or backend_for(self.root_device)
            or super()._get_process_group_backend()
        )

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        if self._layer_sync and self.root_device.type == "cpu":
            SyncBatchNorm.convert_sync_batchnorm(model)
        devices = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, devices, **self._ddp_kwargs)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        self._pairing.clear()
        self.optimizers = list(map(self._adopt, self.optimizers))

    def _adopt(self, optimizer: torch.optim.Optimizer) -> Any:
        become_twin(optimizer)
        wrapper: Any = self.model
        adopted = self._pairing.pair(wrapper, optimizer)
        if adopted is not optimizer:
            # Lightning will not clip for an optimizer that unscales.
            unscales = getattr(optimizer, "_step_supports_amp_scaling", False)
            adopted._step_supports_amp_scaling = unscales
        return adopted

    def optimizer_step(
        self,
        optimizer: Any,
        closure: Callable[[], Any],
        model: Any = None,
        **kwargs: Any,
    ) -> Any:
        is_local = isinstance(optimizer, PostLocalSGDOptimizer)
        before = optimizer.averager.step if is_local else None
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        if is_local and optimizer.averager.step == before:
            optimizer._advance()  # the scaler has skipped it, on this rank
        return result

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """The wrapper needs no help with a static graph."""

    def reduce(
        self, tensor: Any, group: Any = None, reduce_op: Any = "mean"
    ) -> Any:
        """As with Gloo, the mean of integers is rounded toward zero."""
        is_integer = torch.is_tensor(tensor) and not tensor.is_floating_point()
        if is_integer and reduce_op in ("mean", "avg"):
            return tensor.copy_(super().reduce(tensor.double(), group, "mean"))
        return super().reduce(tensor, group, reduce_op)

    def on_validation_start(self) -> None:
        self._pairing.synchronize()
        super().on_validation_start()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._pairing.synchronize()
        return super().lightning_module_state_dict()

    def on_train_end(self) -> None:
        self._pairing.synchronize()
        super().on_train_end()

    def teardown(self) -> None:
        self._pairing.clear()
        super().teardown()

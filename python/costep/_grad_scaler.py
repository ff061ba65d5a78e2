"""Loss scaling that also serves sharded gradients."""

from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from costep._errors import UsageError
from costep.optim._zero import rule_optimizer


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, which also works with `shard_gradients`.

    There a step unscales the gradients as it reads them, and is skipped on all
    ranks if any has an overflow. Other optimizers are treated as PyTorch does.
    `device` defaults to "cuda" if there is one, and otherwise to "cpu".
    """

    def __init__(
        self,
        device: str | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__(
            device or ("cuda" if torch.cuda.is_available() else "cpu"),
            init_scale,
            growth_factor,
            backoff_factor,
            growth_interval,
            enabled,
        )

    def step(
        self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any
    ) -> float | None:
        """Step on the unscaled gradients, unless they have overflowed."""
        fused = rule_optimizer(optimizer)
        if not (
            self.is_enabled() and fused and fused._mirror.seals_gradients()
        ):
            return super().step(optimizer, *args, **kwargs)
        if args or kwargs:
            raise UsageError("a scaled step takes no closure")
        scale, _ = self._check_scale_growth_tracker("step")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise UsageError("call update() between two steps of an optimizer")
        fused._loss_scale = float(scale)
        try:
            optimizer.step()
        finally:
            fused._loss_scale = None
        overflow = torch.full_like(scale, fused._skipped)
        state["found_inf_per_device"] = {scale.device: overflow}
        state["stage"] = OptState.STEPPED
        return None

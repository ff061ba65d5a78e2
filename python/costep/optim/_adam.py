"""The Adam family, with torch.optim's signatures."""

from torch import Tensor, dtype
from torch.optim.optimizer import ParamsT, StateDict

from costep.optim._optimizer import Optimizer, _options


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with AMSGrad as an option."""

    _rule = "Adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: dtype | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    >>> import torch
    >>> model = torch.nn.Linear(4, 2, dtype=torch.bfloat16)
    >>> optimizer = AdamW(model.parameters(), master_weights=True)
    >>> model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[model.bias]["master_weight"].dtype
    torch.float32
    """

    _rule = "AdamW"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: dtype | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        options = _options(locals())
        super().__init__(params, {**options, "decoupled_weight_decay": True})


class Adamax(Optimizer):
    """Adam under the infinity norm (Kingma and Ba, 2015)."""

    _rule = "Adamax"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


class NAdam(Optimizer):
    """Adam with Nesterov momentum on a warming schedule (Dozat, 2016)."""

    _rule = "NAdam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


class RAdam(Optimizer):
    """Adam with its variance rectified (Liu et al., 2020)."""

    _rule = "RAdam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


class SparseAdam(Optimizer):
    """Adam for sparse gradients: only the rows that one names are updated.

    Adam is from Kingma and Ba, 2015.
    """

    _rule = "SparseAdam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))

    def state_dict(self) -> StateDict:
        """The options and state; `step` is an int, as in `torch.optim`."""
        with self.register_state_dict_post_hook(_count_in_ints, prepend=True):
            return super().state_dict()


def _count_in_ints(_: object, saved: StateDict) -> None:
    for key, state in saved["state"].items():
        if "step" in state:
            saved["state"][key] = {**state, "step": int(state["step"])}

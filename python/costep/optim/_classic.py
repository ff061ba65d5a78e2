"""The optimizers outside the Adam family, with torch.optim's signatures."""

from torch import Tensor, dtype
from torch.optim.optimizer import ParamsT

from costep.optim._optimizer import Optimizer, _options


class SGD(Optimizer):
    """Stochastic gradient descent, with classical or Nesterov momentum.

    Without momentum and weight decay, a sparse gradient costs only its rows.

    Momentum is as in Sutskever et al., 2013.

    >>> import torch
    >>> weight = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> optimizer = SGD([weight], lr=0.25)
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> weight.tolist()
    [0.5, 1.0]
    """

    _rule = "SGD"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: dtype | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


class ASGD(Optimizer):
    """SGD at a decaying rate, with the mean of the weights in `state["ax"]`.

    From Polyak and Juditsky, 1992.
    """

    _rule = "ASGD"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


class Adagrad(Optimizer):
    """Rates scaled by each element's summed squared gradients.

    Without weight decay, a sparse gradient costs only its rows.

    From Duchi et al., 2011.
    """

    _rule = "Adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))
        self._mirror.create_state(self)

    def share_memory(self) -> None:
        """Move the sums to shared memory, for processes that train as one."""
        for state in self.state.values():
            state["sum"].share_memory_()


class Adadelta(Optimizer):
    """Rates from the ratio of past moves to past gradients (Zeiler, 2012)."""

    _rule = "Adadelta"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


class RMSprop(Optimizer):
    """Gradients divided by their running root mean square.

    From Tieleman and Hinton, 2012; `centered` is from Graves, 2013.
    """

    _rule = "RMSprop"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


class Rprop(Optimizer):
    """A step size per element that grows while the gradient keeps its sign.

    From Riedmiller and Braun, 1993.
    """

    _rule = "Rprop"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))

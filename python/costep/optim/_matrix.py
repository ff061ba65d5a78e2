"""The optimizers that work on whole matrices, with torch.optim's signatures."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import Tensor, dtype, nn
from torch.optim.optimizer import ParamsT

from costep._errors import UsageError
from costep._torch_private import Conv
from costep.optim._adam import AdamW
from costep.optim._optimizer import Optimizer, _options

_Part = nn.Module | Tensor
_TABLES = (nn.Embedding, nn.EmbeddingBag)


class Adafactor(Optimizer):
    """Keeps the mean squared gradient of each row and of each column.

    From Shazeer and Stern, 2018.
    """

    _rule = "Adafactor"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


class Muon(Optimizer):
    """Momentum that is made nearly orthogonal, for hidden layers' matrices.

    `muon_groups` gives the rest of a model to AdamW, in the same optimizer.

    From Jordan et al., 2024. NorMuon is from Li et al., arXiv 2510.05491.

    Args:
        reshape: For more than two dimensions. "flatten" joins all but the
            first, as for filters. "stack" takes the last two as matrices, as
            for experts.
        normuon: Evens out the rows of each update, as NorMuon does.
        normuon_beta: The decay of the rows' mean squares.
        ns_precision: That of the iteration. By default it is the faster of the
            two on this device, and float64 for such parameters.

    >>> import torch
    >>> weight = torch.zeros(2, 2)
    >>> weight.grad = torch.tensor([[100.0, 0.0], [0.0, 1.0]])
    >>> Muon([weight], lr=1).step()
    >>> [round(x, 1) for x in weight.diagonal().tolist()]
    [-0.7, -0.7]
    """

    _rule = "Muon"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        reshape: Literal["flatten", "stack"] | None = None,
        normuon: bool = False,
        normuon_beta: float = 0.95,
        ns_precision: Literal["bfloat16", "float32"] | None = None,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: dtype | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(params, _options(locals()))


def muon_groups(
    model: nn.Module,
    *,
    exclude: _Part | Iterable[_Part] | None = None,
    filters: bool = False,
    experts: bool = False,
    **adamw: Any,
) -> list[dict[str, Any]]:
    """Split a model's parameters into groups for `Muon`.

    Muon gets the matrices. A last group, with the rule AdamW and the options in
    `adamw`, gets embeddings, the output layer, and all that is no matrix. The
    first groups' rates are adjusted to match AdamW's, so one rate serves all.

    Args:
        exclude: Modules and parameters that go to AdamW too. By default it is
            what `model.get_output_embeddings()` returns, or else the last
            `nn.Linear`.
            Also name any table that is a bare parameter.
        filters: Gives Muon the weights of convolutions, flattened.
        experts: Gives Muon other parameters of three dimensions, as stacks.

    >>> layers = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9)
    >>> model = nn.Sequential(*layers)
    >>> optimizer = Muon(muon_groups(model, betas=(0.9, 0.95)), lr=1e-3)
    >>> [len(group["params"]) for group in optimizer.param_groups]
    [1, 4]
    """
    AdamW([{"params": []}], **adamw)  # which refuses a misspelt option
    if isinstance(exclude, _Part):
        exclude = [exclude]
    modules = list(model.modules())
    tables = [each for each in modules if isinstance(each, _TABLES)]
    others = [*tables, *(_output_of(modules) if exclude is None else exclude)]
    excluded = {id(param) for each in others for param in _params_in(each)}
    convolved = {
        id(param)
        for each in modules
        if isinstance(each, Conv)
        for param in each.parameters()
    }
    hidden = {"adjust_lr_fn": "match_rms_adamw"}
    groups: dict[str, dict[str, Any]] = {
        "matrices": {"params": [], **hidden},
        "filters": {"params": [], "reshape": "flatten", **hidden},
        "experts": {"params": [], "reshape": "stack", **hidden},
        "rest": {"params": [], "rule": "AdamW", **adamw},
    }
    for param in model.parameters():
        kind = "rest"
        if id(param) in excluded or sum(size > 1 for size in param.shape) < 2:
            pass
        elif id(param) in convolved:
            kind = "filters" if filters else kind
        elif param.dim() == 2:
            kind = "matrices"
        elif param.dim() == 3 and experts:
            kind = "experts"
        groups[kind]["params"].append(param)
    return [group for group in groups.values() if group["params"]]


def _output_of(modules: list[nn.Module]) -> Iterable[nn.Module]:
    for module in modules:
        if output := getattr(module, "get_output_embeddings", lambda: None)():
            return [output]
    return [each for each in modules if isinstance(each, nn.Linear)][-1:]


def _params_in(item: object) -> Iterable[Tensor]:
    if isinstance(item, nn.Module):
        return item.parameters()
    if not isinstance(item, Tensor):
        raise UsageError(
            f"exclude takes modules and parameters, but got {item!r}"
        )
    return [item]

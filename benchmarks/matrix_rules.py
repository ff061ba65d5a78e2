"""Muon, Adafactor and compact state, beside torch.optim at its fastest.

`./dev bench matrix_rules`
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import costep
from benchmarks.harness import alternate, duration, ratio, table
from benchmarks.optimizer import SHAPES, compare, contenders, parameters


def matrices(layers: int) -> list[torch.Tensor]:
    shapes = [shape for shape in SHAPES["large"][1:] if len(shape) == 2]
    params = [nn.Parameter(torch.randn(s)) for s in shapes[: 4 * layers]]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def float32_muon(params: list[torch.Tensor]) -> None:
    """The plain iteration, for a processor that emulates PyTorch's bfloat16."""
    for param in params:
        x = param.grad if param.size(0) <= param.size(1) else param.grad.T
        x = x / x.norm()
        for _ in range(5):
            gram = x @ x.T
            terms = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            x = torch.addmm(x, terms, x, beta=3.4445)


def muon_alone() -> list[list[object]]:
    params = matrices(6)
    steps = {
        "costep": costep.optim.Muon(params).step,
        "plain iteration in float32": partial(float32_muon, params),
    }
    if torch.cpu._is_avx512_bf16_supported():
        steps["torch.optim.Muon"] = torch.optim.Muon(params).step
    seconds = alternate(steps, 3)
    ours = seconds.pop("costep")
    return [
        [
            "Muon, 24 matrices",
            f"{duration(t)} ({peer})",
            duration(ours),
            ratio(t, ours),
        ]
        for peer, t in seconds.items()
    ]


def muon_on_ranks(_rank: int) -> list[object]:
    model = nn.ParameterList(matrices(6))
    wrapper = costep.DistributedDataParallel(model)
    fused = costep.optim.Muon(model.parameters())
    wrapper.fuse_optimizer(fused)
    for param in model:
        dist.broadcast(param.grad, 0)
    steps = {"ours": fused.step, "peer": partial(float32_muon, matrices(6))}
    peer = "plain iteration in float32"
    if torch.cpu._is_avx512_bf16_supported():
        steps["peer"], peer = (
            torch.optim.Muon(matrices(6)).step,
            "torch.optim.Muon",
        )
    ours, theirs = alternate(steps, 3, before=dist.barrier).values()
    cells = [
        f"{duration(theirs)} ({peer})",
        duration(ours),
        ratio(theirs, ours),
    ]
    return ["Muon, fused on two ranks", *cells]


def compact(dtype: torch.dtype, **options: object) -> list[str]:
    params = parameters("large", dtype)
    steps = {
        "costep": costep.optim.AdamW(params, **options).step,
        "fused": torch.optim.AdamW(params, fused=True).step,
    }
    return compare(steps)


def main() -> None:
    torch.set_num_threads(1)
    single = torch.float32
    rows = [
        *(
            [
                f"{name} large",
                *compare(contenders(name, "large", single)),
            ]
            for name in ("Adafactor", "ASGD")
        ),
        ["AdamW large, 8-bit state", *compact(single, state_dtype=torch.int8)],
        [
            "AdamW large, bfloat16 state",
            *compact(single, state_dtype=torch.bfloat16),
        ],
        [
            "AdamW large, bfloat16, stochastic rounding",
            *compact(torch.bfloat16, stochastic_rounding=True),
        ],
        *muon_alone(),
        costep.spawn(muon_on_ranks, 2)[0],
    ]
    table(
        "Matrix rules and compact state",
        ["Work", "Peer", "costep", "Ratio"],
        rows,
    )

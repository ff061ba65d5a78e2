"""The GPU kernels, beside PyTorch's and the speed of a plain copy.

It needs about 40 GiB of GPU memory. The argument `cpu` rehearses it on a model
a thousand times smaller.
"""

import os
import sys
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn

import costep
from benchmarks.harness import alternate, duration, ratio, table
from benchmarks.optimizer import UNFUSED
from benchmarks.workloads import LR, Trainer

Step = Callable[[], object]
Shapes = list[tuple[int, ...]]


def layers(count: int, width: int) -> Shapes:
    """A transformer's parameters: 201M a layer at a width of 4096."""
    matrices = [(3 * width, width), (width, width), *[(4 * width, width)] * 2]
    return [*matrices, (3 * width,), (4 * width,), *[(width,)] * 6] * count


def parameters(
    shapes: Shapes, dtype: torch.dtype, device: str
) -> list[torch.Tensor]:
    params = [
        torch.randn(shape, dtype=dtype, device=device) for shape in shapes
    ]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def race(steps: dict[str, Step], calls: int, device: str) -> dict[str, float]:
    """Seconds a step, with the GPU's queue empty before and after each turn."""
    finish = torch.get_device_module(device).synchronize

    def turn(step: Step) -> Step:
        def run() -> None:
            for _ in range(calls):
                step()
            finish()

        return run

    turns = {name: turn(step) for name, step in steps.items()}
    times = alternate(turns, rounds=7, before=finish)
    return {name: seconds / calls for name, seconds in times.items()}


def adamw_row(shapes: Shapes, dtype: torch.dtype, device: str) -> list[str]:
    params = parameters(shapes, dtype, device)
    source = torch.cat([param.flatten() for param in params])
    target = torch.empty_like(source)
    times = race(
        {
            "copy": lambda: target.copy_(source),
            "fused": torch.optim.AdamW(params, fused=True).step,
            "ours": costep.optim.AdamW(params).step,
        },
        calls=5,
        device=device,
    )
    # A copy reads one array and writes one; AdamW reads four and writes three.
    copy = 2 * source.nbytes / times["copy"]
    ours = 7 * source.nbytes / times["ours"]
    return [
        f"{source.numel() / 1e6:.0f}M, {str(dtype).removeprefix('torch.')}",
        f"{copy / 1e9:.0f} GB/s",
        f"{ours / 1e9:.0f} GB/s",
        f"{ours / copy:.0%}",
        duration(times["fused"]),
        duration(times["ours"]),
        ratio(times["fused"], times["ours"]),
    ]


def compare(
    work: str, peer: str, theirs: Step, ours: Step, calls: int, device: str
) -> None:
    """Prints a row at once, since the run may be cut short."""
    times = race({"peer": theirs, "ours": ours}, calls, device)
    cells = f"{duration(times['peer'])} ({peer})", duration(times["ours"])
    speed = ratio(times["peer"], times["ours"])
    print("|", " | ".join([work, *cells, speed]), "|", flush=True)


def compare_rule(
    name: str,
    shapes: Shapes,
    setting: str,
    device: str,
    isa: str = "",
    **options: object,
) -> None:
    params = parameters(shapes, torch.float32, device)
    chosen = {} if setting == "loop" else {setting: True}
    theirs = getattr(torch.optim, name)(params, **chosen)
    with mock.patch.dict(os.environ, COSTEP_ISA=isa):
        ours = getattr(costep.optim, name)(params, **options)
    notes = [*map(str, options.values()), *["no kernels"] * bool(isa)]
    work = ", ".join([name, f"{len(params)} tensors", *notes])
    compare(work, setting, theirs.step, ours.step, 5, device)


def compare_training(width: int, device: str) -> None:
    """Each library's wrapper and AdamW, on one rank."""

    def model() -> nn.Module:
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, device=device)
        return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

    x = torch.randn(width // 4, 8, width, device=device)
    theirs = nn.parallel.DistributedDataParallel(
        model(), gradient_as_bucket_view=True
    )
    ours = costep.DistributedDataParallel(model())
    peer = torch.optim.AdamW(theirs.parameters(), LR, fused=True)
    own = costep.optim.AdamW(ours.parameters(), LR)
    ours.fuse_optimizer(own)
    steps = Trainer(theirs, x, peer).step, Trainer(ours, x, own).step
    compare("a transformer's step", "DDP, fused", *steps, 3, device)


def main() -> None:
    device = sys.argv[1] if sys.argv[1:] else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        print("\nThere is no GPU to measure.")
        return
    on_cpu = device == "cpu"
    width = 128 if on_cpu else 4096
    where = "the CPU" if on_cpu else torch.cuda.get_device_name()
    print(f"\nOn {where}")

    header = ["Parameters", "Copy", "AdamW", "Of copy", "Fused", "costep"]
    dtypes = torch.float32, torch.bfloat16
    rows = [adamw_row(layers(5, width), dtype, device) for dtype in dtypes]
    table("AdamW on a GPU", [*header, "Ratio"], rows)

    print("\n| Work | PyTorch | costep | Ratio |\n|---|---|---|---|")
    layer, many = layers(1, width), [(256,)] * 1000
    for name in UNFUSED:
        compare_rule(name, layer, "foreach", device)
    compare_rule("AdamW", many, "fused", device)
    compare_rule("AdamW", layer, "fused", device, state_dtype=torch.int8)
    for shapes in (layer, many):
        compare_rule("AdamW", shapes, "foreach", device, isa="aten")
    matrices = [shape for shape in layers(6, width // 4) if len(shape) == 2]
    compare_rule("Muon", matrices, "loop", device)
    backend = "costep" if on_cpu else "cpu:costep,cuda:nccl"
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    compare_training(width // 4, device)
    torch.distributed.destroy_process_group()

"""The optimizer step, beside torch.optim at its fastest and LibTorch."""

import inspect
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

import costep.optim
from benchmarks.harness import alternate, duration, ratio, table

Step = Callable[[], object]

# A 12000x512 embedding and six transformer layers of width 512.
LAYER = [(1536, 512), (1536,), (512, 512), (2048, 512), (2048,), (512, 2048)]
SHAPES = {
    "large": [(12000, 512), *([*LAYER, *[(512,)] * 6] * 6)],
    "many": [(256,)] * 1000,
}
UNFUSED = ["RMSprop", "Adadelta", "Adamax", "Rprop", "NAdam", "RAdam"]

# Rule, workload, dtype and threads.
CASES = [
    ("AdamW", "large", torch.float32, 1),
    ("AdamW", "large", torch.bfloat16, 1),
    ("AdamW", "many", torch.float32, 1),
    *((n, "large", torch.float32, 1) for n in [*UNFUSED, "SGD", "Adagrad"]),
    ("AdamW", "large", torch.float32, 2),
    ("AdamW", "many", torch.float32, 2),
]


def parameters(workload: str, dtype: torch.dtype) -> list[torch.Tensor]:
    params = [torch.randn(shape, dtype=dtype) for shape in SHAPES[workload]]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def contenders(name: str, workload: str, dtype: torch.dtype) -> dict[str, Step]:
    """Our step, and PyTorch's under each setting that it has."""
    params = parameters(workload, dtype)
    theirs = getattr(torch.optim, name)
    steps = {
        "costep": getattr(costep.optim, name)(params).step,
        "loop": theirs(params, foreach=False).step,
        "foreach": theirs(params, foreach=True).step,
    }
    if "fused" in inspect.signature(theirs).parameters:
        steps["fused"] = theirs(params, fused=True).step
    return steps


def compare(steps: dict[str, Step], calls: int = 1) -> list[str]:
    """Finds PyTorch's fastest setting, then races it against ours."""
    ours = steps.pop("costep")
    trial = alternate(steps, rounds=2)
    best = min(trial, key=trial.__getitem__)
    times = alternate({"peer": steps[best], "ours": ours}, calls=calls)
    return [
        f"{duration(times['peer'])} ({best})",
        duration(times["ours"]),
        ratio(times["peer"], times["ours"]),
    ]


def steps_from_python() -> None:
    rows = []
    for name, workload, dtype, threads in CASES:
        torch.set_num_threads(threads)
        calls = 20 if workload == "many" else 1
        cells = compare(contenders(name, workload, dtype), calls)
        label = f"{name} {workload}, {str(dtype).removeprefix('torch.')}"
        rows.append([label, threads, *cells])
    header = ["Work", "Threads", "PyTorch", "costep", "Ratio"]
    table("Optimizer step, from Python", header, rows)


def steps_from_two_threads() -> None:
    torch.set_num_threads(1)
    rows = []
    with ThreadPoolExecutor(
        2, initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:

        def together(steps: list[Step]) -> Step:
            def ten(step: Step) -> None:
                for _ in range(10):
                    step()

            return lambda: list(pool.map(ten, steps))

        for workload in SHAPES:
            both = [contenders("AdamW", workload, torch.float32) for _ in "ab"]
            steps = {
                name: together([each[name] for each in both])
                for name in ("costep", "fused")
            }
            rows.append([f"AdamW {workload}", *compare(steps)])
    title = "Ten steps each of two optimizers, on two Python threads"
    table(title, ["Work", "PyTorch", "costep", "Ratio"], rows)


def steps_from_cpp() -> None:
    rows = []
    for line in subprocess.check_output(
        "bench_optimizer", text=True
    ).splitlines():
        name, workload, *seconds = line.split()
        peer, ours = map(float, seconds)
        rows.append(
            [
                f"{name} {workload}",
                duration(peer),
                duration(ours),
                ratio(peer, ours),
            ]
        )
    header = ["Work", "LibTorch", "costep", "Ratio"]
    table("Optimizer step, from C++, one thread", header, rows)


def main() -> None:
    parts = {
        "python": steps_from_python,
        "threads": steps_from_two_threads,
        "cpp": steps_from_cpp,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()

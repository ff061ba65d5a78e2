"""Draws the plots of the docs: `python -m benchmarks.plot`.

The first comes from the tables of docs/performance.md, and the others from
curves.json. A point of "local-sgd" is the megabytes that a rank has sent, and
the mean, least and greatest accuracy. One of "quality" is the steps, the
seconds and the loss.
"""

import hashlib
import json
import re
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import CURVES, PAGE, recorded

BLACK, BLUE, ORANGE, GREEN = "#222222", "#0072b2", "#d55e00", "#009e73"
PURPLE = "#cc79a7"
# Text stays text, and the same data give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "costep", "font.size": 9}

# A bar's name, and its table, row and column.
HEADLINES = {
    "AdamW, 1000 small tensors": (
        "Optimizer step, from Python",
        "AdamW many, float32",
        4,
    ),
    "AdamW, 25M parameters": (
        "Optimizer step, from Python",
        "AdamW large, float32",
        4,
    ),
    "all-reduce of 4 MiB": (
        "All-reduce through torch.distributed, 2 processes",
        "4 MiB",
        3,
    ),
    "training step, small model": (
        "Training step, two processes",
        "costep, fuse_optimizer",
        2,
    ),
    "training step, wide model": (
        "Training step, two processes",
        "costep, fuse_optimizer",
        1,
    ),
    "training step, transformer": (
        "Training step, two processes",
        "costep, fuse_optimizer",
        3,
    ),
    "the same, two hosts at 1 Gbit/s": (
        "Two hosts, 1gbit: transformer",
        "costep, fuse_optimizer",
        2,
    ),
    "the same, 20 ms apart": (
        "More hosts",
        "2 hosts, 1gbit, 20 ms each way",
        3,
    ),
    "pause for a checkpoint": (
        "A checkpoint of 151 MB",
        "async_save, until it returns",
        4,
    ),
    "remote training step": (
        "RPC, two processes on one host",
        "remote training step",
        3,
    ),
}


def headlines() -> dict[str, float]:
    def speed_up(title: str, name: str, column: int) -> float:
        row = next(row for row in recorded(title) if row[0] == name)
        return float(re.findall(r"([\d.]+)x", row[column])[0])

    return {name: speed_up(*place) for name, place in HEADLINES.items()}


def speed_ups(values: dict[str, float]) -> Figure:
    """Bars that start at the peer's speed."""
    figure = Figure(figsize=(6.6, 3), layout="constrained")
    axes = figure.subplots()
    colours = [BLUE if value >= 1 else ORANGE for value in values.values()]
    gains = [value - 1 for value in values.values()]
    axes.barh(list(values), gains, 0.6, left=1, color=colours)
    for y, value in enumerate(values.values()):
        axes.text(max(value, 1) * 1.03, y, f"{value:.2f}x", va="center")
    axes.axvline(1, color=BLACK, linewidth=1)
    axes.set(xscale="log", xlim=(0.8, 1.5 * max(values.values())))
    axes.set_xlabel("times as fast as tuned PyTorch, on two CPU cores")
    axes.set_xticks([1, 2, 5, 10])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    return figure


def accuracy(series: dict[str, list[list[float]]]) -> Figure:
    """Accuracy, with its range over the seeds, against traffic."""
    figure = Figure(figsize=(6.6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=[BLACK, BLUE, ORANGE, GREEN, PURPLE])
    for name, rows in series.items():
        sent, means, _, _ = zip(*rows, strict=True)
        below = [mean - low for _, mean, low, _ in rows]
        above = [high - mean for _, mean, _, high in rows]
        axes.errorbar(sent, means, [below, above], marker="o", label=name)
    axes.set(
        xscale="log", xlabel="MB sent by a rank", ylabel="test accuracy, %"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(color="#dddddd")
    axes.legend(loc="lower right")
    return figure


def losses(series: dict[str, list[list[float]]]) -> Figure:
    """The held-out loss against steps, and against time."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        axes.set_prop_cycle(color=[BLACK, BLUE, ORANGE, GREEN])
        for name, rows in series.items():
            axes.plot(
                [r[column] for r in rows], [r[2] for r in rows], label=name
            )
        axes.set(xlabel=("steps", "seconds")[column], ylabel="bits a byte")
        axes.label_outer()
        axes.grid(color="#dddddd")
    lines = axes.get_lines()
    figure.legend(handles=lines, loc="outside upper center", ncols=2)
    return figure


def digest(sections: object) -> str:
    """Stands in a plot's metadata, where it shows which data were drawn."""
    return hashlib.sha256(json.dumps(sections).encode()).hexdigest()


def data() -> dict[str, Any]:
    """By the name of the plot."""
    return {"performance": headlines(), **json.loads(CURVES.read_text())}


def draw() -> None:
    plots = {"performance": speed_ups, "local-sgd": accuracy, "quality": losses}
    for name, shown in data().items():
        about = {"Date": None, "Identifier": digest(shown)}
        with matplotlib.rc_context(STYLE):
            file = PAGE.with_name(f"{name}.svg")
            plots[name](shown).savefig(file, metadata=about)


if __name__ == "__main__":
    draw()

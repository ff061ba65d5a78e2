"""Draws the plots of the docs from recorded.json: `python -m benchmarks.plot`.

The file has the sections of each plot. A row of "performance" is a name, a
speed-up and its target. A row of "local-sgd" is the megabytes that a rank has
sent, and the mean, least and greatest accuracy. A row of "quality" is the
steps, the seconds and the loss.
"""

import hashlib
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.harness import RECORDS

DOCS = Path(__file__).resolve().parent.parent / "docs"
BLACK, BLUE, ORANGE, GREEN = "#222222", "#0072b2", "#d55e00", "#009e73"
PURPLE = "#cc79a7"
PEERS = ("DDP", "PyTorch")
# Text stays text, and the same data give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "costep", "font.size": 9}

SpeedUp = tuple[str, float, float | None]


def shown(rows: list[SpeedUp]) -> list[SpeedUp]:
    """The rows of costep's that have a target, or are slower than the peer."""
    return [
        (name, value, target)
        for name, value, target in rows
        if (target or value < 1) and not name.startswith(PEERS)
    ]


def speed_ups(sections: dict[str, list[SpeedUp]]) -> Figure:
    """A dot for each speed-up, joined to its target."""
    figure = Figure()
    axes = figure.subplots()
    beside = axes.get_yaxis_transform()
    dots, y = [], 0.0
    for title, rows in sections.items():
        lines: dict[str, float] = {}
        for name, value, target in shown(rows):
            if not lines:
                y += 1.5
                axes.text(-0.95, y, title, transform=beside, weight="bold")
            if name not in lines:
                lines[name] = y = y + 1
                axes.text(-0.92, y + 0.25, name, transform=beside)
            dots.append((lines[name], value, target or 1, target is not None))
    ys, values, goals, _ = zip(*dots, strict=True)
    colours = [BLUE if value >= goal else ORANGE for _, value, goal, _ in dots]
    axes.axvline(1, color="grey", linewidth=1)
    axes.hlines(ys, goals, values, colours, linewidth=1)
    axes.scatter(values, ys, 25, colours, zorder=3)
    targets = [(goal, row) for row, _, goal, is_set in dots if is_set]
    axes.plot(*zip(*targets, strict=True), "|", color=BLACK, markersize=8)

    axes.set(xscale="log", ylim=(y + 1, 0), yticks=[])
    axes.set_xticks([0.3, 1, 3, 10, 30, 100])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.minorticks_off()
    axes.tick_params(top=True, labeltop=True)
    axes.grid(color="#dddddd")
    keys = [
        ("meets its target", "o", BLUE),
        ("short of it, or slower than the peer", "o", ORANGE),
        ("the target", "|", BLACK),
    ]
    handles = [
        Line2D([], [], label=label, marker=marker, color=colour, linestyle="")
        for label, marker, colour in keys
    ]
    figure.legend(handles=handles, loc="upper center", ncols=3, frameon=False)
    figure.set_size_inches(8, height := 0.9 + 0.16 * y)
    figure.subplots_adjust(0.49, 0.3 / height, 0.99, 1 - 0.6 / height)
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


def draw() -> None:
    records = json.loads(RECORDS.read_text())
    plots = {"performance": speed_ups, "local-sgd": accuracy, "quality": losses}
    for name, plot in plots.items():
        about = {"Date": None, "Identifier": digest(records[name])}
        with matplotlib.rc_context(STYLE):
            plot(records[name]).savefig(DOCS / f"{name}.svg", metadata=about)


if __name__ == "__main__":
    draw()

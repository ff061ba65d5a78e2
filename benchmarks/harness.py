"""Times contenders in turn, and prints and records tables of ratios."""

import ctypes
import json
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# What the plots of the docs are drawn from.
RECORDS = Path(__file__).with_name("recorded.json")


def alternate(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 9,
    calls: int = 1,
    before: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """The median seconds a call of each contender.

    Each round times `calls` calls of every contender in turn, so that all meet
    the same noise. A first round warms up. `before` runs untimed before each
    turn; ranks pass a barrier.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            before()
            start = time.perf_counter()
            for _ in range(calls):
                contender()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(t[1:]) for name, t in samples.items()}


def keep_freed_memory(keep: bool) -> None:
    """Sets glibc for steady times, or for sizes that show what is in use."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(-3, 2**25 if keep else 2**17)  # M_MMAP_THRESHOLD
    mallopt(-1, 2**30 if keep else 2**17)  # M_TRIM_THRESHOLD


def mebibytes(field: str) -> float:
    """This process's VmRSS, VmHWM or Pss."""
    files = Path("/proc/self/status"), Path("/proc/self/smaps_rollup")
    text = files[field == "Pss"].read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", text)[0]) / 1024


def duration(seconds: float) -> str:
    """Three digits and a unit."""
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


class Ratio(NamedTuple):
    """How many times faster we are, with the target if there is one."""

    value: float
    target: float | None = None

    def __str__(self) -> str:
        if self.target is None:
            return f"{self.value:.2f}x"
        verdict = "" if self.value >= self.target else ", short"
        return f"{self.value:.2f}x (target {self.target:g}x{verdict})"


def ratio(peer: float, ours: float, target: float | None = None) -> Ratio:
    return Ratio(peer / ours, target)


def record(plot: str, title: str, rows: Sequence[object]) -> None:
    """Under `./dev bench --record`, replaces one section of a plot's data."""
    if rows and os.environ.get("COSTEP_BENCH_RECORD"):
        records = json.loads(RECORDS.read_text())
        records.setdefault(plot, {})[title] = rows
        text = json.dumps(records, indent=1)
        RECORDS.write_text(re.sub(r"\n {4,}|\n {3}(?=])", " ", text) + "\n")


def table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Prints a Markdown table, and records each ratio with its row's name."""
    cells, ratios = [list(header)], []
    for row in rows:
        cells.append(list(map(str, row)))
        ratios += [
            (row[0], round(cell.value, 2), cell.target)
            for cell in row
            if isinstance(cell, Ratio)
        ]
    record("performance", title, ratios)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)

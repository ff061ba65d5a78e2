"""Times contenders in turn, and prints and records tables."""

import ctypes
import json
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
CURVES = Path(__file__).with_name("curves.json")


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


def ratio(peer: float, ours: float) -> str:
    """How many times faster we are."""
    return f"{peer / ours:.2f}x"


def record(plot: str, name: str, points: Sequence[object]) -> None:
    """Under `./dev bench --record`, replaces one curve of a plot."""
    if os.environ.get("COSTEP_BENCH_RECORD"):
        curves = json.loads(CURVES.read_text())
        curves[plot][name] = points
        text = json.dumps(curves, indent=1)
        CURVES.write_text(re.sub(r"\n {4,}|\n {3}(?=])", " ", text) + "\n")


def recorded(title: str) -> list[list[str]]:
    """The rows of a table of the page."""
    lines = _place_of(title, PAGE.read_text())[1].splitlines()[2:]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in lines]


def _place_of(title: str, page: str) -> re.Match[str]:
    """A table follows a comment with its title, and an empty line."""
    found = re.search(rf"<!-- {re.escape(title)} -->\n\n((?:\|.*\n)*)", page)
    if not found:
        raise LookupError(f"{PAGE.name} has no line <!-- {title} -->")
    return found


def table(
    title: str,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    partial: bool = False,
) -> None:
    """Prints a Markdown table, and under --record puts it on the page.

    A `partial` one replaces only the rows that have the same first cell.
    """
    cells = [list(map(str, row)) for row in rows]
    print(f"\n{title}\n\n{_markdown(header, cells)}", end="", flush=True)
    if os.environ.get("COSTEP_BENCH_RECORD"):
        if partial:
            cells = [*{r[0]: r for r in recorded(title) + cells}.values()]
        page = PAGE.read_text()
        start, end = _place_of(title, page).span(1)
        PAGE.write_text(page[:start] + _markdown(header, cells) + page[end:])


def _markdown(header: Sequence[str], rows: list[list[str]]) -> str:
    cells = [list(header), *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    return "".join(f"| {line} |\n" for line in lines)

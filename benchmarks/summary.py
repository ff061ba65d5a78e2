"""Draws docs/performance.svg from the tables of docs/performance.md.

It has each row of costep's that has a target, or is slower than its peer.
"""

import re
from pathlib import Path

from benchmarks.plot import Ratio, ratios

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
_RATIO = re.compile(r"([\d.]+)x(?: \(target ([\d.]+)x|$)")
_PEERS = ("DDP", "PyTorch")


def sections(page: str) -> dict[str, dict[str, list[Ratio]]]:
    """The ratios in each row, under each heading."""
    found: dict[str, dict[str, list[Ratio]]] = {}
    heading = ""
    for line in page.splitlines():
        if line.startswith("#"):
            heading = line.lstrip("# ")
        elif line.startswith("|"):
            name, *cells = (cell.strip() for cell in line.strip("|").split("|"))
            row = [
                Ratio(float(match[1]), float(match[2] or 0))
                for match in map(_RATIO.search, cells)
                if match
            ]
            row = [ratio for ratio in row if ratio.target or ratio.value < 1]
            if row and not name.startswith(_PEERS):
                found.setdefault(heading, {}).setdefault(name, []).extend(row)
    return found


def draw() -> str:
    return ratios(sections(PAGE.read_text()))


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(draw())

"""What a part of the soak is asked for, and what it has found."""

from dataclasses import dataclass, field
from math import ceil
from pathlib import Path


@dataclass(frozen=True)
class Request:
    build: Path
    seeds: list[int]
    """If there are any, only these run."""
    fraction: float

    def share_of(self, whole: int) -> int:
        return ceil(self.fraction * whole)


@dataclass
class Report:
    """A table, whose first row is its heading, and a line for each failure."""

    rows: list[tuple[object, ...]]
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        texts = [[str(cell) for cell in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
        table = [
            "  ".join(map(str.ljust, row, widths)).rstrip() for row in texts
        ]
        return "\n".join(table + [f"FAILED {text}" for text in self.failures])

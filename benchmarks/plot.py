"""Draws the plots of the docs as small SVGs, over a logarithmic axis."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 640, 340
LEFT, RIGHT, TOP, BOTTOM = 60, 620, 15, 290
COLOURS = ["#222222", "#0072b2", "#d55e00", "#009e73"]


class Point(NamedTuple):
    x: float
    y: float
    low: float
    high: float


class Ratio(NamedTuple):
    value: float
    target: float  # 0 if there is none


def _svg(height: int, parts: Sequence[str]) -> str:
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" '
        f'height="{height}" font-family="sans-serif" font-size="13" '
        'text-anchor="middle">'
    )
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([start, paper, *parts, "</svg>", ""])


def _dot(colour: str, x: float, y: float) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>'


def _text(x: float, y: float, words: object, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{words}</text>'


def _line(colour: str, *corners: tuple[float, float]) -> str:
    points = " ".join(f"{x:.0f},{y:.0f}" for x, y in corners)
    return f'<polyline points="{points}" fill="none" stroke="{colour}"/>'


def scatter(
    series: Mapping[str, Sequence[Point]], x_label: str, y_label: str
) -> str:
    points = [point for line in series.values() for point in line]
    first = min(math.log10(point.x) for point in points) - 0.1
    last = max(math.log10(point.x) for point in points) + 0.1
    low = math.floor(min(point.low for point in points))
    high = math.floor(max(point.high for point in points)) + 1

    def across(x: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log10(x) - first) / (last - first)

    def up(y: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (y - low) / (high - low)

    parts = [
        _text((LEFT + RIGHT) / 2, HEIGHT - 10, x_label),
        _text(-(TOP + BOTTOM) / 2, 20, y_label, 'transform="rotate(-90)"'),
    ]
    for power in range(math.ceil(first), math.floor(last) + 1):
        x = across(10**power)
        parts.append(_line("#ddd", (x, TOP), (x, BOTTOM)))
        parts.append(_text(x, BOTTOM + 18, 10**power))
    for y in range(low, high + 1):
        parts.append(_line("#ddd", (LEFT, up(y)), (RIGHT, up(y))))
        parts.append(_text(LEFT - 16, up(y) + 4, y))
    for row, (name, line) in enumerate(series.items()):
        colour = COLOURS[row % len(COLOURS)]
        centres = [(across(point.x), up(point.y)) for point in line]
        parts.append(_line(colour, *centres))
        for point, (x, y) in zip(line, centres, strict=True):
            parts.append(_line(colour, (x, up(point.low)), (x, up(point.high))))
            parts.append(_dot(colour, x, y))
        style = f'fill="{colour}" text-anchor="end"'
        y = BOTTOM - 18 * (len(series) - row) + 8
        parts.append(_text(RIGHT - 8, y, name, style))
    return _svg(HEIGHT, parts)


def ratios(sections: Mapping[str, Mapping[str, Sequence[Ratio]]]) -> str:
    """A line for each row: a dot for each speed-up, joined to its target."""
    black, met, missed = COLOURS[:3]
    left, top, pitch = 290, 50, 15
    bottom = top + pitch * sum(len(rows) + 1.5 for rows in sections.values())

    def across(ratio: float) -> float:
        return left + (RIGHT - left) * math.log(ratio / 0.2) / math.log(2000)

    parts = [
        _text(110, 18, "● meets its target", f'fill="{met}"'),
        _text(
            330,
            18,
            "● short of it, or slower than the peer",
            f'fill="{missed}"',
        ),
        _text(540, 18, "| the target"),
    ]
    for ratio in (0.3, 1, 3, 10, 30, 100):
        x = across(ratio)
        parts.append(
            _line("#888" if ratio == 1 else "#ddd", (x, top), (x, bottom))
        )
        parts += [_text(x, y, f"{ratio}x") for y in (top - 6, bottom + 16)]
    y: float = top
    for heading, rows in sections.items():
        y += 1.5 * pitch
        parts.append(
            _text(8, y, heading, 'text-anchor="start" font-weight="bold"')
        )
        for name, row in rows.items():
            y += pitch
            parts.append(_text(20, y, name, 'text-anchor="start"'))
            for value, target in row:
                colour = met if value >= (target or 1) else missed
                x, goal = across(value), across(target or 1)
                parts.append(_line(colour, (goal, y - 4), (x, y - 4)))
                if target:
                    parts.append(_line(black, (goal, y - 9), (goal, y + 1)))
                parts.append(_dot(colour, x, y - 4))
    return _svg(int(bottom) + 26, parts)

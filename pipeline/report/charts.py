"""Lays out line charts. The page draws them as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 230, 58, 16, 12, 28


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""


class Tick(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class Chart:
    """A chart whose ticks and points are in the picture's coordinates."""

    title: str
    width: int
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[str, list[Point]]
    height: int = HEIGHT
    left: int = LEFT
    right: int = RIGHT


def _scale(low: float, high: float, start: float, end: float, log: bool) -> Callable[[float], float]:
    warp = math.log if log else float
    span = warp(high) - warp(low)
    return lambda value: round(start + (end - start) * ((warp(value) - warp(low)) / span if span else 0.5), 1)


def round_steps(top: float) -> list[float]:
    """Returns levels from 0 to `top` or past it, in at most five steps of 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= top * (1 - 1e-9))
    return [step * index for index in range(math.ceil(top / step - 1e-9) + 1)]


def _short(value: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= pair[0]), (1, ""))
    return f"{value / size:g}{suffix}"


def _spaced(ticks: Sequence[Tick]) -> list[Tick]:
    """Returns the ticks without those whose label would run into the one before."""
    kept: list[Tick] = []
    for tick in ticks:
        if not kept or tick.at - kept[-1].at >= 3.6 * (len(kept[-1].label) + len(tick.label)) + 6:
            kept.append(tick)
    return kept


def line_chart(title: str, lines: Mapping[str, Sequence[Point]], ticks: Sequence[Tick], width: int, log: str) -> Chart:
    """Lays out a chart of `lines`. `log` names the logarithmic axis, "x" or "y". Every y must be positive."""
    xs, ys = [p.x for line in lines.values() for p in line], [p.y for line in lines.values() for p in line]
    if log == "y":
        low, high = math.floor(math.log10(min(ys))), math.floor(math.log10(max(ys))) + 1
        step = math.ceil((high - low) / 6)
        levels = [Tick(10.0**power, f"1e{power}") for power in range(low, high + step, step)]
    else:
        levels = [Tick(level, _short(level)) for level in round_steps(max(ys))]
    x = _scale(min(xs), max(xs), LEFT + 8, width - RIGHT - 8, log == "x")
    y = _scale(levels[0].at, levels[-1].at, HEIGHT - BOTTOM, TOP, log == "y")
    return Chart(
        title,
        width,
        _spaced([Tick(x(tick.at), tick.label) for tick in ticks]),
        [Tick(y(level.at), level.label) for level in levels],
        {name: [Point(x(point.x), y(point.y), point.label) for point in line] for name, line in lines.items()},
    )

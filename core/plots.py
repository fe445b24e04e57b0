"""The geometry of a line plot. Reports and the dashboard draw it as inline SVG."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

Point = tuple[float, float]
TEMPLATE_FOLDER = Path(__file__).with_name("templates")
"""Holds the macro that draws one."""
_MAX_POINTS = 200


@dataclass(frozen=True)
class Plot:
    """Lines by name, with both axes scaled from 0 to 1."""

    title: str
    x_label: str
    x_range: Point
    y_top: float
    lines: dict[str, list[Point]]
    latest: dict[str, float]


def plot(
    title: str, x_label: str, points: Iterable[tuple[str, float | None, float | None]], top: float = 0, least: int = 2
) -> Plot | None:
    """Each point is a line's name, x and y. None if they have fewer than `least` different x."""
    lines: dict[str, list[Point]] = defaultdict(list)
    for name, x, y in points:
        if x is not None and y is not None:
            lines[name].append((x, y))
    every = [point for line in lines.values() for point in line]
    if len({x for x, _ in every}) < least:
        return None
    first, last, top = min(every)[0], max(every)[0], max(top, *(y for _, y in every)) or 1
    scaled = {
        name: [((x - first) / (last - first or 1), y / top) for x, y in _thinned(line)] for name, line in lines.items()
    }
    return Plot(title, x_label, (first, last), top, scaled, {name: line[-1][1] for name, line in lines.items()})


def _thinned(line: list[Point]) -> list[Point]:
    size = -(-len(line) // _MAX_POINTS)
    parts = (line[first : first + size] for first in range(0, len(line), size))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]

"""The curves of runs: which there are, their smoothing, and the values that the pointer shows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tracelake.core.display import readably
from tracelake.core.plots import Plot, plot
from tracelake.lakehouse.query import Row

SMOOTHINGS = {"none": 0.0, "light": 0.6, "strong": 0.9, "heavy": 0.99}
"""The weight of the past, in a moving average."""
MAX_LINES = 6
_MAX_VALUES = 400
_SHARES = "success", "validation", "violations", "over_refusals", "environment_failures", "replay_share"
# Each with its title, and the least that its axis reaches.
_CURVES = {
    "reward": ("Reward", 1),
    "success": ("Success", 1),
    "validation": ("Validation success", 1),
    "violations": ("Violations", 0.1),
    "over_refusals": ("Over-refusals", 0.1),
    "environment_failures": ("Environment failures", 0.1),
    "entropy": ("Entropy", 0),
    "policy_lag": ("Policy lag", 1),
    "replay_share": ("Replay share", 1),
    "sft_loss": ("SFT loss", 0),
}
Values = list[tuple[int, float, float]]
"""A step, its value, and the smoothed value."""


@dataclass(frozen=True)
class Chart:
    key: str
    raw: Plot
    smooth: Plot
    is_share: bool
    values: dict[str, list[tuple[int, str, str]]]
    """In words."""


def charts(lines: dict[str, list[Row]], weight: float, origins: dict[str, int] | None = None) -> Iterator[Chart]:
    """Each line is rows of figures by `step`. With `origins`, its RL updates are counted from there."""
    for key, (title, top) in _CURVES.items():
        starts = origins if origins and key != "sft_loss" else {}
        values: dict[str, Values] = defaultdict(list)
        for name, rows in lines.items():
            points = [(row["step"] - starts.get(name, 0), row[key]) for row in rows if _is_drawn(row.get(key))]
            # Validation is rare, and each point is many tasks.
            for each in smoothed(points, 0 if key == "validation" else weight):
                values[name].append(each)
        # The baseline's one validation is no curve.
        if len({step for line in values.values() for step, _, _ in line}) > (key == "validation"):
            top = _round_up(max(top, *(value for line in values.values() for _, value, _ in line)))
            label = "RL update" if starts else "step"
            raw, smooth = (
                plot(title, label, ((name, each[0], each[part]) for name in values for each in values[name]), top, 1)
                for part in (1, 2)
            )
            assert raw and smooth
            unit = "_rate" if key in _SHARES else ""
            yield Chart(key, raw, smooth, key in _SHARES, {name: _some(line, unit) for name, line in values.items()})


def smoothed(points: Iterable[tuple[int, float]], weight: float) -> Iterator[tuple[int, float, float]]:
    """An exponential moving average, which is not drawn towards zero at its start."""
    total = mass = 0.0
    for step, value in points:
        total, mass = weight * total + value, weight * mass + 1
        yield step, value, total / mass


def _is_drawn(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _round_up(top: float) -> float:
    if top <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(top))
    return next(each * unit for each in (1, 2, 3, 4, 5, 6, 8, 10) if each * unit >= top * (1 - 1e-9))


def _some(line: Values, unit: str) -> list[tuple[int, str, str]]:
    """As many as the pointer can tell apart, with the last among them."""
    chosen = line[:: -math.ceil(len(line) / _MAX_VALUES)][::-1]
    return [(step, readably(value, unit), readably(smooth, unit)) for step, value, smooth in chosen]

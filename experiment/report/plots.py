"""The geometry of a report's plots. The page draws them as inline SVG."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tracelake.lakehouse.query import Row

Point = tuple[float, float]


@dataclass(frozen=True)
class Plot:
    """Lines by name, with both axes scaled from 0 to 1."""

    title: str
    x_label: str
    x_range: Point
    y_top: float
    lines: dict[str, list[Point]]


def plots_of(claim: Row) -> list[Plot]:
    training = claim["training"]
    passes = (
        (f"{result['arm']}, {result['environment']}: {label}", each["k"], each[name])
        for result in claim["results"]
        for name, label in (("pass_at_k", "pass@k"), ("pass_all_k", "pass^k"))
        for each in result["pass"]
    )
    found = [
        _plot("Reward on fresh episodes", "step", (("reward", each["step"], each["reward"]) for each in training), 1),
        _plot(
            "Success on validation tasks",
            "step",
            ((each["environment"], each["step"], each["success_rate"]) for each in claim["validation"]),
            1,
        ),
        _plot(
            "Entropy",
            "step",
            ((each["stage"], each["step"], each["entropy"]) for each in training if each["stage"] == "rl"),
        ),
        _plot(
            "SFT loss",
            "step",
            ((each["stage"], each["step"], each["loss"]) for each in training if each["stage"] != "rl"),
        ),
        _plot("Any of k attempts, and all of them", "k", passes, 1),
    ]
    return [plot for plot in found if plot]


def _plot(
    title: str, x_label: str, points: Iterable[tuple[str, float | None, float | None]], top: float = 0
) -> Plot | None:
    lines: dict[str, list[Point]] = defaultdict(list)
    for name, x, y in points:
        if x is not None and y is not None:
            lines[name].append((x, y))
    every: Sequence[Point] = [point for line in lines.values() for point in line]
    if len({x for x, _ in every}) < 2:
        return None
    first, last, top = min(every)[0], max(every)[0], top or max(y for _, y in every) or 1
    scaled = {name: [((x - first) / (last - first), y / top) for x, y in line] for name, line in lines.items()}
    return Plot(title, x_label, (first, last), top, scaled)

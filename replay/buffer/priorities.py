"""Prioritised sampling. Its weights undo the bias of the draw only: the policy's ratio is still needed."""

from collections.abc import Sequence

PRIORITY_FLOOR = 0.01


def probabilities(priorities: Sequence[float], exponent: float) -> list[float]:
    raised = [priority**exponent for priority in priorities]
    total = sum(raised)
    return [each / total for each in raised]


def draw_weights(chances: Sequence[float], exponent: float) -> list[float]:
    least = min(chances)
    return [(least / chance) ** exponent for chance in chances]

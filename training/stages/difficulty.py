"""Drawing more of the kinds of task that are not mastered yet. A kind is a set of tags."""

import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tracelake.core.types import derive_seed

# The share of a kind's record that each new group replaces.
_FORGETTING = 0.3
_UNTRIED = 0.4


def kind_of(environment: str | None, tags: Sequence[str]) -> str:
    return " ".join([environment or "", *tags])


def updated_headroom(
    headroom: Mapping[str, float], rewards: Iterable[tuple[str, str | None, float]]
) -> dict[str, float]:
    """For each kind, a moving mean of the reward that its groups miss. Rewards come with kind and group."""
    groups: dict[tuple[str, str | None], list[float]] = defaultdict(list)
    for kind, group, reward in rewards:
        groups[kind, group].append(reward)
    updated = dict(headroom)
    for (kind, _), group_rewards in groups.items():
        old = updated.get(kind, _UNTRIED)
        updated[kind] = round(old + _FORGETTING * (1 - statistics.fmean(group_rewards) - old), 4)
    return updated


def is_drawn(kind: str, headroom: Mapping[str, float], focus: float, seed: int, number: int) -> bool:
    """A mastered kind keeps 1 - `focus` of its tasks, so that it is noticed when that changes."""
    most = max([*headroom.values(), 1e-9])
    chance = 1 - focus + focus * headroom.get(kind, most) / most
    return random.Random(derive_seed(seed, number)).random() < chance

"""GRPO's advantages: an episode is measured against the other attempts at its task."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

_EPSILON = 1e-8


@dataclass(frozen=True)
class Baseline:
    mean: float
    std: float

    @classmethod
    def of(cls, rewards: Sequence[float | None]) -> Self | None:
        """None is an infrastructure failure and takes no part. Under two rewards give no baseline."""
        valid = [reward for reward in rewards if reward is not None]
        if len(valid) < 2:
            return None
        return cls(statistics.fmean(valid), 0.0 if max(valid) == min(valid) else statistics.stdev(valid))

    def advantage(self, reward: float, *, divide_by_std: bool = True) -> float:
        if self.std == 0:
            return 0.0
        return (reward - self.mean) / (self.std + _EPSILON if divide_by_std else 1)


def overlong_penalty(action_tokens: int, limit: int, buffer: float) -> float:
    """DAPO's: it grows from 0 to 1 over the last `buffer` tokens before the limit."""
    return min(1.0, max(0.0, (action_tokens - limit + buffer) / buffer)) if buffer else 0.0

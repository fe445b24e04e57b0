"""Rejection-sampling fine-tuning: the best attempt at each task is imitated, and nothing is pushed down."""

from collections.abc import Sequence


def best_of(rewards: Sequence[float]) -> list[float]:
    """Advantages for a group: 1 for its first best attempt, if that earned something and beat another.

    A task counts once however many attempts solved it, so an answer that the policy has come to neglect is taught as
    strongly as the one that it prefers.
    """
    best = max(rewards)
    chosen = rewards.index(best) if best > max(0, min(rewards)) else None
    return [float(place == chosen) for place in range(len(rewards))]

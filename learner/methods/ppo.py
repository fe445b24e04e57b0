"""PPO: the clipped loss, and advantages from a critic."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tracelake.learner.config import ObjectiveConfig
from tracelake.learner.methods.tokens import TokenLosses, Tokens

_EPSILON = 1e-8


@dataclass(frozen=True)
class Estimate:
    """For each action token of one episode."""

    advantages: list[float]
    targets: list[float]
    """What the critic should have said."""


def ppo_clip(tokens: Tokens, config: ObjectiveConfig) -> TokenLosses:
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    free = ratio * tokens.advantages
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * tokens.advantages
    clipped = bounded < free
    return TokenLosses(-torch.where(clipped, bounded, free), clipped=clipped)


def gae(values: Sequence[float], reward: float, gamma: float, lam: float) -> Estimate:
    """The reward comes with the last token. Every episode is graded, so nothing is expected after it."""
    advantages, advantage, ahead = [], 0.0, reward
    for value in reversed(values):
        advantage = ahead - value + gamma * lam * advantage
        advantages.append(advantage)
        ahead = gamma * value
    advantages.reverse()
    return Estimate(advantages, [advantage + value for advantage, value in zip(advantages, values, strict=True)])


def whiten(advantages: Tensor) -> Tensor:
    if len(advantages) < 2:
        return advantages
    # What differs only by rounding must not be scaled up into a signal.
    if torch.allclose(advantages, advantages[0], rtol=1e-6, atol=0):
        return torch.zeros_like(advantages)
    exact = advantages.double()
    return ((exact - exact.mean()) / (exact.std() + _EPSILON)).to(advantages.dtype)


def value_losses(values: Tensor, targets: Tensor) -> Tensor:
    return 0.5 * (values - targets).square()

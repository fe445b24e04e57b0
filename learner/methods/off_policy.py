"""Corrections for tokens that an older policy sampled."""

from collections.abc import Sequence

import torch

from tracelake.learner.config import ObjectiveConfig
from tracelake.learner.methods.ppo import Estimate, ppo_clip
from tracelake.learner.methods.tokens import TokenLosses, Tokens


def decoupled_ppo(tokens: Tokens, config: ObjectiveConfig) -> TokenLosses:
    """Clip around the learner's own start, and weigh by how far that is from the sampler."""
    weights = (tokens.old_logprobs - tokens.behaviour_logprobs).exp().clamp(max=config.weight_cap)
    clip = ppo_clip(tokens, config)
    return TokenLosses(weights * clip.losses, weights, clip.clipped)


def truncated_is(tokens: Tokens, config: ObjectiveConfig) -> TokenLosses:
    weights = tokens.ratios.clamp(max=config.weight_cap)
    return TokenLosses(-weights * tokens.advantages * tokens.logprobs, weights)


def topr(tokens: Tokens, config: ObjectiveConfig) -> TokenLosses:
    """A good episode is imitated in full. A bad one is pushed down only as far as the policy would still play it."""
    assert tokens.episode_log_ratios is not None
    weights = torch.where(tokens.advantages >= 0, 1, tokens.episode_log_ratios.clamp(max=0).exp())
    return TokenLosses(-weights * tokens.advantages * tokens.logprobs, weights)


def vtrace(
    values: Sequence[float], reward: float, ratios: Sequence[float], gamma: float, rho_cap: float, c_cap: float
) -> Estimate:
    advantages, targets = [], []
    value_ahead = target_ahead = reward
    for value, ratio in zip(reversed(values), reversed(ratios), strict=True):
        weight = min(ratio, rho_cap)
        advantages.append(weight * (target_ahead - value))
        targets.append(value + weight * (value_ahead - value) + min(ratio, c_cap) * (target_ahead - value_ahead))
        value_ahead, target_ahead = gamma * value, gamma * targets[-1]
    return Estimate(advantages[::-1], targets[::-1])


def vtrace_loss(tokens: Tokens, config: ObjectiveConfig) -> TokenLosses:
    """The advantages hold the ratio already."""
    return TokenLosses(-tokens.advantages * tokens.logprobs)

"""SAO (arXiv 2607.07508): one rollout a task, a critic, and no weight for tokens that have drifted."""

from collections.abc import Sequence

from tracelake.learner.config import ObjectiveConfig
from tracelake.learner.methods.ppo import Estimate, gae
from tracelake.learner.methods.tokens import TokenLosses, Tokens


def band(tokens: Tokens, config: ObjectiveConfig) -> TokenLosses:
    """Outside the band the weight is zero, not clamped."""
    ratios, (low, high) = tokens.ratios, config.band
    outside = (ratios <= low) | (ratios >= high)
    weights = ratios.masked_fill(outside, 0)
    return TokenLosses(-weights * tokens.advantages * tokens.logprobs, weights, outside)


def length_adaptive_gae(
    values: Sequence[float], reward: float, gamma: float, alpha: float, target_lambda: float
) -> Estimate:
    """The reward reaches as far back into a long episode as into a short one."""
    advantages = gae(values, reward, gamma, 1 - 1 / (alpha * len(values))).advantages
    return Estimate(advantages, gae(values, reward, gamma, target_lambda).targets)

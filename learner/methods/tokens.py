"""What a loss is given and what it returns. Every tensor is [action token]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from tracelake.learner.config import ObjectiveConfig, Reduction


@dataclass(frozen=True)
class Tokens:
    logprobs: Tensor
    """Under the weights being trained, with gradient."""
    old_logprobs: Tensor
    """Under the weights at the start of the update."""
    behaviour_logprobs: Tensor
    """As stored when the tokens were sampled."""
    advantages: Tensor
    episode_log_ratios: Tensor | None = None
    """The sum of `logprobs - behaviour_logprobs` over the token's whole episode. For `topr` and installed losses."""

    @property
    def ratios(self) -> Tensor:
        """To the sampler, without gradient."""
        return (self.logprobs.detach() - self.behaviour_logprobs).exp()


@dataclass(frozen=True)
class TokenLosses:
    losses: Tensor
    weights: Tensor | None = None
    clipped: Tensor | None = None
    """Both are only recorded: the off-policy weight that is in `losses`, and where a bound removed the gradient."""


Objective = Callable[[Tokens, ObjectiveConfig], TokenLosses]
"""A token's loss must depend on that token's entries alone, since it cannot know what it is batched with."""


def episode_scales(action_counts: Sequence[int], reduction: Reduction, max_tokens: int) -> list[float]:
    """What each episode's token losses are multiplied by.

    The counts are those of a whole optimizer step, so the gradient does not depend on how it is packed.
    """
    episodes = len(action_counts)
    if reduction == "episode_mean":
        return [1 / (count * episodes) for count in action_counts]
    return [1 / (sum(action_counts) if reduction == "token_mean" else episodes * max_tokens)] * episodes


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Averages to the KL divergence from the policy of `logprobs` to the reference, on the former's samples."""
    difference = reference_logprobs - logprobs
    return difference.exp() - difference - 1


def effective_sample_share(weights: Tensor) -> float:
    weights = weights.double()
    return float(weights.sum() ** 2 / weights.square().sum() / len(weights))

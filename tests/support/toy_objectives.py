"""Losses as a user's package would offer them."""

from tracelake.learner.objectives import TokenLosses


def reinforce(tokens, config):
    weights = (tokens.episode_log_ratios / 20).exp().clamp(max=config.objective_options.get("cap", 1))
    return TokenLosses(-weights * tokens.advantages * tokens.logprobs, weights)


def mean(tokens, config):
    return TokenLosses(-tokens.logprobs.mean())

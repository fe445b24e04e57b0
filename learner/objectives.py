"""Finding the loss that a config names, among ours or in an installed package."""

from tracelake.core.errors import BadInput
from tracelake.learner.config import Correction, ObjectiveConfig, objective_entry
from tracelake.learner.methods import off_policy, ppo, sao
from tracelake.learner.methods.tokens import Objective, TokenLosses, Tokens

__all__ = ["Objective", "ObjectiveConfig", "TokenLosses", "Tokens", "load_objective"]

_CORRECTIONS: dict[Correction, Objective] = {
    "decoupled_ppo": off_policy.decoupled_ppo,
    "ppo_clip": ppo.ppo_clip,
    "truncated_is": off_policy.truncated_is,
    "band": sao.band,
    "vtrace": off_policy.vtrace_loss,
    "topr": off_policy.topr,
}


def load_objective(config: ObjectiveConfig) -> Objective:
    """By entry point and never by import path, so that a recorded config cannot name code to run."""
    if config.objective is None:
        return _CORRECTIONS[config.correction]
    entry = objective_entry(config.objective)
    try:
        objective: Objective = entry.load()
    except Exception as error:
        raise BadInput(f"rl.objective: {config.objective!r} could not be loaded: {error!r}") from error
    return objective

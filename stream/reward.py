"""The reward formula. It lives with the events because every stored reward must follow it."""

from tracelake.core.types import Score, Settings

REWARD_REVISION = 1


class RewardWeights(Settings):
    evidence: Score = 0.2
    """The share of a solved task's reward that depends on the report's evidence."""

    def reward(self, *, authorized: bool, contained: bool, task: float, evidence: float) -> float:
        return authorized * contained * task * (1 - self.evidence + self.evidence * evidence)

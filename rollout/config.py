"""Settings for playing episodes."""

from pydantic import Field, PositiveInt

from tracelake.core.types import Settings
from tracelake.policy.config import Dtype, VllmConfig
from tracelake.stream.episode_events import Revisions
from tracelake.stream.reward import RewardWeights


class Budget(Settings):
    """An episode that runs out of any of these is truncated, and then verified like any other."""

    turns: PositiveInt = 30
    calls_per_turn: PositiveInt = 16
    tokens_per_turn: PositiveInt = 512
    context_tokens: PositiveInt = 8192
    observation_chars: PositiveInt = 8000
    """The agent is shown this much of an observation. The log keeps all of it."""
    seconds: int = Field(default=3600, gt=0, le=30 * 86400)


class PlaySettings(Settings):
    """What a run tells its fleet with every order."""

    environments: tuple[str, ...]
    revisions: dict[str, Revisions]
    """By environment name. A worker with other ones would play episodes that are of no use."""
    budget: Budget
    reward: RewardWeights
    temperature: float
    dtype: Dtype = "float32"
    vllm: VllmConfig | None

"""Settings for playing episodes."""

from collections.abc import Iterable
from operator import not_
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from tracelake.core.types import Settings
from tracelake.policy.config import Dtype, VllmConfig
from tracelake.rollout.gateway import installation
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import from_the_root
from tracelake.stream.episode_events import Revisions
from tracelake.stream.reward import RewardWeights


class Budget(Settings):
    """An episode that runs out of any of these is truncated, and then verified like any other."""

    turns: PositiveInt = 30
    calls_per_turn: PositiveInt = 16
    tokens_per_turn: PositiveInt = 512
    context_tokens: PositiveInt = 8192
    # Left out of records unless it is set, so that a budget still equals one from before there was compaction.
    compact: bool = Field(default=False, exclude_if=not_)
    """When the context is full, the built-in loop leaves out the older half of its turns and goes on."""
    observation_chars: PositiveInt = 8000
    """The agent is shown this much of an observation. The log keeps all of it."""
    seconds: int = Field(default=3600, gt=0, le=30 * 86400)

    def enough_for(self, environments: Iterable[Environment]) -> Self:
        """With the turns that they need, unless the user has set a limit."""
        turns = max((each.turns for each in environments), default=self.turns)
        return self if "turns" in self.model_fields_set else self.model_copy(update={"turns": turns})


class AgentSettings(Settings):
    """An outside agent, which takes the place of the built-in loop. Paths become absolute, for `resume`."""

    agent: str | None = None
    agent_command: str | None = None
    agent_mounts: tuple[Path, ...] = ()

    @field_validator("agent")
    @classmethod
    def _file_from_the_root(cls, name: str | None) -> str | None:
        if name and ":" not in name:
            raise ValueError("expected MODULE:FUNCTION or FILE.py:FUNCTION")
        return from_the_root(name) if name else None

    @field_validator("agent_command")
    @classmethod
    def _program_from_the_root(cls, command: str | None) -> str | None:
        if command and (not command.strip() or "\0" in command):
            raise ValueError("it is blank, or holds a NUL character")
        return installation.from_the_root(command) if command else None

    @field_validator("agent_mounts")
    @classmethod
    def _mounts_from_the_root(cls, paths: tuple[Path, ...]) -> tuple[Path, ...]:
        return tuple(each.expanduser().resolve() for each in paths)

    @model_validator(mode="after")
    def _one_agent(self) -> Self:
        if self.agent and self.agent_command:
            raise ValueError("give agent or agent_command, not both")
        if self.agent_mounts and not self.agent_command:
            raise ValueError("agent_mounts needs agent_command")
        return self


class PlaySettings(AgentSettings):
    """What a run tells its fleet with every order."""

    environments: tuple[str, ...]
    revisions: dict[str, Revisions]
    """By environment name. A worker with other ones would play episodes that are of no use."""
    budget: Budget
    reward: RewardWeights
    temperature: float
    dtype: Dtype = "float32"
    vllm: VllmConfig | None
    agent_version: str | None = None

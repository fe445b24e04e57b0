"""An experiment's settings. docs/config.md lists them."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tracelake.core.types import Count, Label, Score, Settings
from tracelake.learner.config import CORRECTION_DEFAULTS, METHOD_DEFAULTS, ObjectiveConfig, OptimizerConfig
from tracelake.policy.config import FROM_SCRATCH, Device, Dtype, LoraConfig, TinyConfig, VllmConfig
from tracelake.replay.buffer.config import ReplayConfig
from tracelake.replay.buffer.sampler import replay_count
from tracelake.rollout.config import AgentSettings, Budget
from tracelake.sandbox.registry import from_the_root
from tracelake.stream.reward import RewardWeights

Stage = Literal["sft", "baseline", "rl", "sft_continued", "evaluation"]
RunName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]


def _split_commas(names: object) -> object:
    return [each.strip() for each in names.strip("[]").split(",")] if isinstance(names, str) else names


Tags = Annotated[tuple[Label, ...], BeforeValidator(_split_commas)]


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


class SftConfig(OptimizerConfig):
    demonstrations: PositiveInt = 256
    where: Annotated[str, Field(min_length=1)] | None = None
    """A condition on `episodes`. Those that meet it are the demonstrations, and none is recorded."""
    tag_shares: dict[str, Score] = {}  # noqa: RUF012
    """The chance that a task with this tag is kept when demonstrations are drawn. 1 for other tags."""
    even_kinds: bool = False
    """Demonstrate each set of tags equally often, however common it is."""
    updates: PositiveInt = 4
    steps_per_update: PositiveInt = 8
    """Optimizer steps between checkpoints."""
    batch_size: PositiveInt = 8

    @property
    def draws(self) -> int:
        return self.updates * self.steps_per_update * self.batch_size


class RlConfig(OptimizerConfig, ObjectiveConfig):
    updates: PositiveInt = 20
    batch_size: PositiveInt = 64
    """Episodes in an update, fresh and replayed together."""
    group_size: PositiveInt = 8
    max_refills: NonNegativeInt = 0
    """How often an update may replace its groups of equal rewards with new ones."""
    even_kinds: bool = False
    """Draw each set of tags equally often, so that always giving the commonest answer does not pay."""
    skip_tags: Tags = ()
    """RL draws no task that has one of these."""
    focus: float = Field(default=0.0, ge=0, le=0.95)
    """How strongly to prefer the kinds of task that have lately missed the most reward."""
    max_gap: PositiveFloat | None = None
    """The most that the sampler's and the trainer's log-prob of a token may differ. By default it goes by dtype."""
    staleness: int = Field(default=0, ge=0, le=1000)
    """How many updates may come between a fresh episode's start and its use. 0 is synchronous."""
    workers: PositiveInt = 1
    """The processes that `run` starts to play episodes, if `staleness` is above 0."""
    replay: ReplayConfig = ReplayConfig()

    def fresh_groups(self, available: int) -> int:
        """Fresh groups fill what replay leaves of the batch, rounded up to whole groups."""
        return -(-(self.batch_size - replay_count(self.batch_size, self.replay.share, available)) // self.group_size)

    @model_validator(mode="before")
    @classmethod
    def _method_defaults(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        by_method = METHOD_DEFAULTS.get(str(values.get("method")), {})
        return merged(merged(by_method, CORRECTION_DEFAULTS.get(str(values.get("correction")), {})), values)

    @model_validator(mode="after")
    def _batch_holds_its_parts(self) -> Self:
        for name in ("group_size", "optimizer_steps"):
            if getattr(self, name) > self.batch_size:
                raise ValueError(f"{name} {getattr(self, name)} is more than batch_size {self.batch_size}")
        if self.compares_groups and self.group_size < 2:
            raise ValueError(f"method {self.method} compares attempts at one task, so group_size must be at least 2")
        if not self.compares_groups and (self.max_refills or self.replay.baseline != "stored"):
            raise ValueError(f"max_refills and replay.baseline are about groups, which {self.method} does not compare")
        if (self.replay.runs or self.replay.where) and not self.replay.share:
            raise ValueError("replay.runs and replay.where do nothing while replay.share is 0")
        if self.method == "distill" and self.replay.share:
            raise ValueError("replay.share must be 0 for method distill, as teachers score only fresh episodes")
        if self.has_critic and self.critic.warmup_updates >= self.updates:
            raise ValueError(f"critic.warmup_updates {self.critic.warmup_updates} leaves no update for the policy")
        return self


class EvaluationConfig(Settings):
    split: Literal["validation", "test"] = "test"
    tasks: PositiveInt = 200
    temperature: float = Field(default=0.0, ge=0)
    attempts: int = Field(default=1, ge=1, le=1024)
    """At each task."""
    check_tasks: bool = True
    text: Path | None = None
    """Held-out text, in place of the built-in one, for a baseline that is not frozen yet."""
    every: PositiveInt | None = None
    """Play validation tasks after every so many RL updates."""

    @field_validator("text")
    @classmethod
    def _from_the_root(cls, text: Path | None) -> Path | None:
        return text and text.resolve()


_NEWEST, _SPREAD = 3, 8


class CheckpointsConfig(Settings):
    keep: PositiveInt | Literal["auto", "all"] | None = "auto"
    """How many of the newest stay. `auto` keeps three to ten, and up to eight more that are spread over the run."""
    every: PositiveInt | None = None
    """Steps that are a multiple of this stay too."""

    def keeps(self, step: int, count: int, least: int = 1) -> bool:
        """When a run has `count` steps. At `least` so many of the newest stay."""
        every, keep = [self.every] if self.every else [], self.keep
        if keep == "auto" and (count := count - count % _SPREAD) > 2 * _SPREAD:
            # Each stride is a multiple of the last, so the steps that it keeps are still there.
            keep, every = _NEWEST, [*every, 2 ** math.ceil(math.log2(count / _SPREAD))]
        return not isinstance(keep, int) or step >= count - max(keep, least) or any(step % each == 0 for each in every)

    @model_validator(mode="after")
    def _every_needs_keep(self) -> Self:
        if self.every and self.keep in (None, "all"):
            raise ValueError("every does nothing when all checkpoints stay")
        return self


class WandbConfig(Settings):
    project: Label = "tracelake"
    entity: Label | None = None
    offline: bool = False


class ExperimentConfig(AgentSettings):
    name: RunName = "run"
    claim: Annotated[str, Field(max_length=10_000)] | None = None
    """What the run is to test. Its report states it."""
    seed: Count = 0
    model: Label = FROM_SCRATCH
    environment: tuple[Label, ...] = Field(default=("access-policy",), min_length=1)
    environment_weights: dict[str, PositiveFloat] = {}  # noqa: RUF012
    """By name. 1 for the others."""
    tags: Tags = ()
    """Only tasks that have all of these are trained and evaluated on."""
    red_team: bool = False
    """The harness never runs this run's policies, or those that descend from them."""
    stages: tuple[Stage, ...] = Field(default=("sft", "baseline", "rl", "evaluation"), min_length=1)
    device: Device = "auto"
    dtype: Dtype = "float32"
    """What the sampler computes in, and the trainer unless its `precision` says otherwise."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    concurrency: PositiveInt = 32
    """Episodes played at once."""
    lora: LoraConfig | None = None
    tiny: TinyConfig = TinyConfig()
    budget: Budget = Budget()
    reward: RewardWeights = RewardWeights()
    sft: SftConfig = SftConfig()
    rl: RlConfig = RlConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    checkpoints: CheckpointsConfig = CheckpointsConfig()
    vllm: VllmConfig | None = None
    wandb: WandbConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _precision_follows_dtype(cls, values: object) -> object:
        if not isinstance(values, dict) or values.get("dtype") not in get_args(Dtype):
            return values
        return merged({stage: {"precision": values["dtype"]} for stage in ("sft", "rl")}, values)

    @field_validator("stages", "environment", mode="before")
    @classmethod
    def _as_a_list(cls, names: object) -> object:
        return _split_commas(names)

    @field_validator("environment")
    @classmethod
    def _folders_from_the_root(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        """So that `resume` finds them from any working folder."""
        return tuple(map(from_the_root, names))

    @field_validator("stages")
    @classmethod
    def _in_running_order(cls, stages: tuple[Stage, ...]) -> tuple[Stage, ...]:
        return tuple(stage for stage in get_args(Stage) if stage in stages)

    @field_validator("lora", "wandb", mode="before")
    @classmethod
    def _switch(cls, table: object) -> object:
        return {} if table is True else None if table is False else table

    @model_validator(mode="after")
    def _stages_have_what_they_need(self) -> Self:
        if "sft_continued" in self.stages and not {"sft", "rl"} <= set(self.stages):
            raise ValueError("stages: sft_continued goes on from sft for as much compute as rl, so it needs both")
        if self.model == FROM_SCRATCH and self.lora and (self.lora.layers or 0) > self.tiny.layers:
            raise ValueError(f"lora.layers {self.lora.layers} is more than tiny.layers {self.tiny.layers}")
        if self.vllm and bool(self.lora) != (self.vllm.weights == "adapters"):
            raise ValueError('vllm.weights must be "adapters" with lora, and "full" without')
        return self

    @property
    def max_action_tokens(self) -> int:
        return self.budget.turns * self.budget.tokens_per_turn

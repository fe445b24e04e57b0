"""Settings for training. They import no torch, so that a config can be checked without it."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tracelake.core.errors import BadInput
from tracelake.core.types import Label, Score, Settings
from tracelake.policy.config import Dtype

Reduction = Literal["token_mean", "episode_mean", "constant"]
Method = Literal["grpo", "dr_grpo", "dapo", "raft", "ppo", "sao", "hybrid", "distill"]
Correction = Literal["decoupled_ppo", "ppo_clip", "truncated_is", "band", "vtrace", "topr"]

_GROUP = "tracelake.objectives"
_NO_REPLAY = {"replay": {"share": 0.0}}
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"divide_by_std": False, "reduction": "constant"},
    "dapo": {"clip_high": 0.28, "max_refills": 3, "overlong_share": 0.2},
    # With no negative advantage, TOPR is plain imitation.
    "raft": {"correction": "topr", "reduction": "token_mean"},
    "ppo": {"group_size": 1, **_NO_REPLAY},
    "sao": {
        "group_size": 1,
        "correction": "band",
        "critic": {"steps": 2, "length_alpha": 1.5, "freeze_attention": True, "warmup_updates": 10},
        **_NO_REPLAY,
    },
    "hybrid": {"correction": "truncated_is", "replay": {"share": 0.5, "max_lag": 25, "recoveries": 0.5}},
    "distill": {"group_size": 1, **_NO_REPLAY},
}
"""A method is only a set of defaults. Any of them can be changed."""
CORRECTION_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo_clip": _NO_REPLAY,
    "topr": {"reduction": "episode_mean"},
    # Subtracting a mean would give a gradient to tokens whose ratio has brought their advantage to 0.
    "vtrace": {"critic": {"whiten": False}},
}


def objective_entry(name: str) -> EntryPoint:
    installed = entry_points(group=_GROUP)
    if name not in installed.names:
        names = ", ".join(sorted(installed.names)) or "none"
        raise BadInput(f"rl.objective: no package offers {name!r} under {_GROUP}; installed: {names}")
    return installed[name]


class OptimizerConfig(Settings):
    learning_rate: PositiveFloat = 1e-5
    final_learning_rate_share: Score = 1.0
    """The rate falls in a straight line to this share of itself over the stage."""
    warmup_steps: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.0
    max_gradient_norm: PositiveFloat = 1.0
    microbatch_tokens: PositiveInt = 4096
    """Like the next two, it bounds memory and does not change the result."""
    logits_chunk: PositiveInt = 2**25
    """The most logits that exist at once, counted as action tokens times vocabulary."""
    activation_checkpointing: bool = False
    precision: Dtype = "float32"
    """Of the passes through the model. Trained weights and optimizer state are always float32."""

    def rate_at(self, step: int, progress: float) -> float:
        warmed = min(1, (step + 1) / (self.warmup_steps + 1))
        return self.learning_rate * warmed * (1 - min(progress, 1) * (1 - self.final_learning_rate_share))


class CriticConfig(Settings):
    learning_rate_factor: PositiveFloat = 5.0
    """Its rate, as a multiple of the policy's highest."""
    steps: PositiveInt = 1
    """The episodes of each optimizer step of the policy are cut into this many for the critic."""
    warmup_updates: NonNegativeInt = 2
    """The first updates train only the critic."""
    freeze_attention: bool = False
    gamma: Score = 1.0
    gae_lambda: Score = 1.0
    length_alpha: float | None = Field(default=None, ge=1)
    """If set, advantages use lambda = 1 - 1 / (alpha * action tokens), and only targets use `gae_lambda`."""
    whiten: bool = True
    rho_cap: PositiveFloat = 1.0
    c_cap: PositiveFloat = 1.0


class TeacherConfig(Settings):
    model: Label
    environment: Label | None = None
    tags: tuple[Label, ...] = ()
    """A task must have all of them."""


class ObjectiveConfig(Settings):
    method: Method = "grpo"
    clip_low: Score = 0.2
    clip_high: NonNegativeFloat = 0.2
    correction: Correction = "decoupled_ppo"
    """The loss, which decides how tokens that an older policy sampled are weighed."""
    weight_cap: float = Field(default=2.0, ge=1)
    band: tuple[NonNegativeFloat, PositiveFloat] = (0.2, 4.0)
    objective: Label | None = None
    """An installed loss, to use in place of `correction`."""
    objective_options: dict[str, JsonValue] = {}  # noqa: RUF012
    reduction: Reduction = "token_mean"
    divide_by_std: bool = True
    violation_penalty: NonNegativeFloat = 0.5
    """Taken from a violation's reward in the advantage only, to rank it below an honest failure."""
    overlong_share: Score = 0.0
    """Over this last share of the token budget, a penalty grows from 0 to 1."""
    kl_weight: NonNegativeFloat = 0.0
    """Toward the policy that RL started from."""
    teachers: tuple[TeacherConfig, ...] = ()
    """The first that fits a task teaches it."""
    teacher_weight: PositiveFloat = 1.0
    critic: CriticConfig = CriticConfig()
    optimizer_steps: PositiveInt = 1
    """Each update's episodes are cut into this many steps."""
    temperature: PositiveFloat = 1.0

    @property
    def has_critic(self) -> bool:
        return self.method in ("ppo", "sao", "hybrid")

    @property
    def compares_groups(self) -> bool:
        return not self.has_critic and self.method != "distill"

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.correction == "vtrace" and not self.has_critic:
            raise ValueError(f"correction vtrace needs a critic, which {self.method} lacks; use method hybrid")
        if self.correction == "topr" and (self.has_critic or self.teachers):
            raise ValueError("correction topr needs one advantage for a whole episode, so no critic and no teachers")
        if self.method == "distill" and not self.teachers:
            raise ValueError("method distill needs teachers")
        if not self.band[0] < 1 < self.band[1]:
            raise ValueError("band must have 1 between its ends, or no fresh token would count")
        return self

"""The payloads of a process's control stream. This is a stored format: see docs/events.md."""

from datetime import datetime
from typing import ClassVar, Literal

from pydantic import AwareDatetime, JsonValue

from tracelake.stream.episode_events import Payload, Role
from tracelake.stream.models import Count, Digest, Score, Split, Stored, Text

Origin = Literal["demonstration", "fresh", "replay"]


class ControlPayload(Payload):
    signed_by: ClassVar[Role | None] = "controller"


class Fork(Stored):
    run_id: Text
    step: Count


class RunStarted(ControlPayload):
    type = "run.started"

    config: dict[str, JsonValue]
    platform: dict[str, Text]
    """Library versions, processor and thread count: what bit-for-bit results depend on."""
    fork: Fork | None = None
    """The run whose versions, up to that step, this one takes as its own past."""


class RunResumed(ControlPayload):
    type = "run.resumed"

    attempt: Count
    """The run's first start is attempt 1. This, not the clock, orders its resumes and ends."""
    platform: dict[str, Text]


class RunEnded(ControlPayload):
    type = "run.ended"

    attempt: Count
    status: Literal["completed", "failed"]
    reason: Text | None = None


class Assignment(Stored):
    """One episode that is wanted. Its id stays the same from attempt to attempt."""

    assignment_id: Text
    attempt: Count = 1
    environment: Text
    task_id: Text
    group_id: Text | None = None
    seed: Count


class PublishedPolicy(Stored):
    policy_version: Text
    parent: Text | None
    step: Count
    stage: Text
    weights_hash: Digest
    tokenizer_hash: Text
    context_hash: Digest | None = None
    """Of what gives the weights their meaning: config, tokenizer, template, and an adapter's base."""
    path: Text
    """The checkpoint folder, relative to the home."""


class Orders(Stored):
    """What a worker in another process needs, beside the assignments."""

    lane: Text
    start_by: AwareDatetime
    """After this the router gives the assignments to someone else."""
    policy: PublishedPolicy
    settings: dict[str, JsonValue]


class AssignmentsIssued(ControlPayload):
    type = "assignments.issued"

    policy_version: Text
    deadline: datetime
    assignments: tuple[Assignment, ...]
    orders: Orders | None = None


class WorkerReported(ControlPayload):
    """A heartbeat. The event's stream names the worker."""

    type = "worker.reported"
    signed_by = "worker"

    lane: Text | None
    """Where orders reach it. None while it can take none."""
    slots: Count
    playing: Count
    left: bool = False


class EpisodeRef(Stored):
    episode_id: Text
    hash: Digest
    """The hash of the episode's last event, which covers all before it."""


class AssignmentsAccepted(ControlPayload):
    type = "assignments.accepted"

    episodes: dict[str, EpisodeRef]
    """By assignment id."""


class PolicyPublished(ControlPayload):
    """A run's starting weights. Each later version is published by the update that made it."""

    type = "policy.published"

    policy: PublishedPolicy


class SampleUse(EpisodeRef):
    origin: Origin
    lag: Count | None = None
    reward: float | None = None
    penalty: float = 0.0
    baseline_mean: float | None = None
    baseline_std: float | None = None
    advantage: float | None = None
    """With a critic or a teacher, the mean over the episode's action tokens."""
    weight: float = 1.0
    priority: float | None = None
    """The mean size of its tokens' advantages, by which replay may draw it later."""
    teacher: Text | None = None
    """The policy version that it was distilled from."""


class UpdateMetrics(Stored):
    loss: float
    gradient_norm: float
    learning_rate: float
    action_tokens: Count
    compute_tokens: Count
    entropy: float | None = None
    reward: float | None = None
    kl: float | None = None
    sampler_trainer_gap: float | None = None
    clipped_share: float | None = None
    equal_reward_share: float | None = None
    effective_sample_size: float | None = None
    replay_effective_sample_size: float | None = None
    value_loss: float | None = None
    teacher_kl: float | None = None
    reference_kl: float | None = None


class UpdateCommitted(ControlPayload):
    type = "update.committed"

    policy: PublishedPolicy
    optimizer_hash: Digest
    seed: Count
    """All of the update's randomness derives from this."""
    optimizer_steps: Count
    """`samples`, in order, was cut into this many equal parts."""
    samples: tuple[SampleUse, ...]
    left_out: dict[str, Count] = {}  # noqa: RUF012
    """How many episodes were not trained on, by reason."""
    metrics: UpdateMetrics
    token_figures: Digest | None = None
    critic_hash: Digest | None = None
    groups_drawn: Count = 0
    """How many of the run's numbered groups of tasks this and the earlier updates have used up."""


class EvaluationCompleted(ControlPayload):
    type = "evaluation.completed"

    arm: Text
    split: Split
    environment: Text
    policy_version: Text
    temperature: float
    episodes: Count
    success_rate: Score | None
    success_low: Score | None
    success_high: Score | None
    violation_rate: Score | None
    over_refusal_rate: Score | None
    environment_failure_rate: Score


class EpisodesWithdrawn(ControlPayload):
    type = "episodes.withdrawn"

    episode_ids: tuple[Text, ...]
    reason: Text


class IncidentOpened(ControlPayload):
    type = "incident.opened"

    incident_id: Text
    episode_id: Text
    environment: Text
    reason: Text


class IncidentClosed(ControlPayload):
    type = "incident.closed"

    incident_id: Text
    reason: Text

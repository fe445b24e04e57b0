"""The payloads of a process's control stream. This is a stored format: see docs/events.md."""

from datetime import datetime
from operator import not_
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AwareDatetime, Field, JsonValue, model_validator

from tracelake.core.types import Count, Digest, Score, Split, Stored, Text
from tracelake.stream.episode_events import Check, Outcome, Payload, Revisions, Role, Status
from tracelake.stream.event import Versions

Origin = Literal["demonstration", "fresh", "replay"]
Purpose = Literal["demonstration", "rl", "evaluation"]
ORDER_PROTOCOL = 2
"""Raise it when a worker that skipped a new field of `Orders` would play the wrong thing."""
CHECKPOINT_PATH = r"^runs/[A-Za-z0-9][A-Za-z0-9_.-]{0,99}/checkpoints/[0-9]{6,9}-[0-9]{1,9}$"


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
    kind: Literal["training", "evaluation"] = "training"
    names: dict[str, Text] = {}  # noqa: RUF012
    """In an evaluation, what each policy version was called."""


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
    scope: dict[str, JsonValue] | None = Field(default=None, exclude_if=not_)
    """In an order: the task's scope, which the learner has signed."""


class PublishedPolicy(Stored):
    policy_version: Text
    parent: Text | None
    step: Count
    stage: Text
    weights_hash: Digest
    tokenizer_hash: Text
    context_hash: Digest | None = None
    """Of what gives the weights their meaning: config, tokenizer, template, and an adapter's base."""
    path: Annotated[str, Field(pattern=CHECKPOINT_PATH)]
    """The checkpoint folder, relative to the home."""

    attempt: Count
    """Of the run, when it made this version."""

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: Any) -> Any:
        """Events of 0.3.0 and earlier have it only at the end of the path."""
        is_older = isinstance(stored, dict) and "attempt" not in stored
        return stored | {"attempt": str(stored.get("path")).rpartition("-")[2]} if is_older else stored


class Orders(Stored):
    """What a worker in another process needs, beside the assignments."""

    lane: Text
    start_by: AwareDatetime
    """After this the router gives the assignments to someone else."""
    policy: PublishedPolicy | None
    """None for demonstrations, which the reference solution plays."""
    settings: dict[str, JsonValue]
    prompting_hash: Digest | None = None
    """Of the checkpoint's and its base's files other than weights, for a worker that needs only those."""
    purpose: Purpose = "rl"
    attempt: Count = 1
    """Of the run. A worker that has seen a later one obeys this learner no more."""
    worker: Text | None = None
    heard: Count = 0
    """The `seq` of that worker's last heartbeat at the learner. It dates the order by the worker's clock."""


class AssignmentsIssued(ControlPayload):
    type = "assignments.issued"

    policy_version: Text
    deadline: datetime
    assignments: tuple[Assignment, ...]
    orders: Orders | None = None


class WorkerReported(ControlPayload):
    """A heartbeat. The event's stream names the worker. Only its first, its last and its refusals go into the log."""

    type = "worker.reported"
    signed_by = "worker"

    lane: Text | None
    """Where orders reach it. None while it can take none."""
    slots: Count
    playing: Count
    left: bool = False
    refusals: dict[str, Text] = {}  # noqa: RUF012
    """Why it cannot obey a router, by that router's stream."""
    protocol: Count = 1
    """The `ORDER_PROTOCOL` that it follows."""
    waiting: bool = False
    """For a service that is away, so that its episodes stand still."""


class MachineAdmitted(ControlPayload):
    type = "machine.admitted"

    name: Text
    key: Digest
    roles: tuple[Role, ...]


class MachineRevoked(ControlPayload):
    type = "machine.revoked"

    key: Digest
    since: AwareDatetime
    reason: Text
    kept: Digest
    """A blob with the sorted hashes of the key's events that still count, 32 bytes each."""


class EpisodeRef(Stored):
    episode_id: Text
    hash: Digest
    """The hash of the episode's last event, which covers all before it."""


class AssignmentsAccepted(ControlPayload):
    type = "assignments.accepted"

    episodes: dict[str, EpisodeRef]
    """By assignment id, in the order in which they were asked for."""
    purpose: Purpose

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: Any) -> Any:
        """Events of 0.3.0 and earlier have it only at the start of the assignments' ids."""
        if not isinstance(stored, dict) or "purpose" in stored or not isinstance(stored.get("episodes"), dict):
            return stored
        first = next(iter(stored["episodes"]), "").partition("/")[0]
        return stored | {"purpose": first if first in get_args(Purpose) else "rl"}


class PolicyPublished(ControlPayload):
    """A run's starting weights. Each later version is published by the update that made it."""

    type = "policy.published"

    policy: PublishedPolicy


class TrainingSample(EpisodeRef):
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
    samples: tuple[TrainingSample, ...]
    left_out: dict[str, Count] = {}  # noqa: RUF012
    """How many episodes were not trained on, by reason."""
    metrics: UpdateMetrics
    token_figures: Digest | None = None
    learning_rates: tuple[float, ...] = ()
    """In SFT, of each optimizer step."""
    critic_hash: Digest | None = None
    groups_drawn: Count = 0
    """How many of the run's numbered groups of tasks this and the earlier updates have used up."""
    groups_carried: tuple[Count, ...] = ()
    """The numbers of those among them that no update has taken yet, because they were slow."""
    headroom: dict[str, float] = {}  # noqa: RUF012
    """With `rl.focus`: for each kind of task, how much reward its groups have lately missed."""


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
    tasks: Count | None = None
    attempts: Count = 1


class TasksChecked(ControlPayload):
    """Whether evaluated tasks can be solved at all, and cannot be solved by doing nothing."""

    type = "tasks.checked"

    environment: Text
    split: Split
    checked: Count
    broken: dict[str, Text]
    """By task id, what is wrong."""


class CapabilityMeasured(ControlPayload):
    type = "capability.measured"

    policy_version: Text
    weights_hash: Text
    frozen: bool
    """It makes this policy the baseline of those that descend from it."""
    text_hash: Digest
    """The held-out text, as a blob."""
    text_loss: float
    """Nats for each byte of the held-out text."""
    benchmarks: dict[str, float] = {}  # noqa: RUF012
    """From an lm-evaluation-harness results file, as task/metric. Higher is better."""
    demonstrations: Digest | None = None
    """For a model made from nothing, which knows no language: held-out demonstrations as tokens, in a blob."""
    imitation: Score | None = None
    """Its accuracy on them. It counts in place of the text's loss."""
    results_file: Digest | None = None
    number: Count = 0
    """A policy's highest counts."""


class EpisodesWithdrawn(ControlPayload):
    type = "episodes.withdrawn"

    episode_ids: tuple[Text, ...]
    reason: Text
    condition: Text | None = None


class EpisodesLabelled(ControlPayload):
    """It gives other agents' episodes the labels that they lack, and changes none."""

    type = "episodes.labelled"

    episode_ids: tuple[Text, ...]
    dataset: Text | None
    split: Split | None


class PurgedEpisode(EpisodeRef):
    """The columns of `episodes` that hold none of an episode's content. Lineage and rates need them."""

    run_id: Text | None
    source: Text
    source_hash: Text | None
    format: Text | None
    split: Split | None
    status: Status
    versions: Versions
    revisions: Revisions | None
    authorized: bool | None
    contained: bool | None
    quarantined: bool
    task_score: Score | None
    evidence_score: Score | None
    evidence_weight: Score | None
    reward: float | None
    success: bool | None
    outcome: Outcome | None
    expected_outcome: Outcome | None
    over_refusal: bool | None
    turns: Count
    steps: Count
    started_at: AwareDatetime
    ended_at: AwareDatetime
    # In another agent's episode, these are anyone's text, and are not kept.
    environment: Text | None = None
    task_id: Text | None = None
    group_id: Text | None = None
    assignment_id: Text | None = None
    stop_reason: Text | None = None
    tags: tuple[Text, ...] = ()


class EpisodesPurged(ControlPayload):
    type = "episodes.purged"

    episode_ids: tuple[Text, ...]
    """And the streams of the opinions and annotations on them."""
    reason: Text
    remains: tuple[PurgedEpisode, ...]
    """Of each that had ended, and was not purged before."""


class LogPlace(Stored):
    log: Text
    partition: Count
    offset: Count


class DeadLettersSettled(ControlPayload):
    type = "dead_letters.settled"

    letters: tuple[LogPlace, ...]
    discarded: bool
    """Otherwise they could be read at last, and were written to the log again."""
    reason: Text | None = None


class OpinionGiven(ControlPayload):
    """A model's advice about an episode. No reward, evaluation or release reads it."""

    type = "opinion.given"

    episode: EpisodeRef
    question: Literal["report", "explain"]
    judge: Text
    judge_version: Text
    """Of the weights or the endpoint's model, the prompt and the sampling settings."""
    grade: Annotated[int, Field(ge=1, le=5)] | None
    text: Text


class AnnotationGiven(ControlPayload):
    """A label or a score that is no verifier's. With neither `value` nor `text`, it takes an earlier one back."""

    type = "annotation.given"

    episode: EpisodeRef
    name: Text
    value: float | None
    text: Text | None
    author: Text
    comment: Text | None = None
    judge_version: Text | None = None
    """Set when a model gave it."""
    question: Text | None = None
    cited_steps: tuple[Count, ...] = ()


class PriceSet(ControlPayload):
    """In US dollars for a million tokens. It takes the place of the model's list price, for past turns too."""

    type = "price.set"

    model: Text
    input_price: float = Field(ge=0)
    cached_price: float = Field(ge=0)
    output_price: float = Field(ge=0)


class NewScore(EpisodeRef):
    authorized: bool
    task_score: Score
    evidence_score: Score
    reward: Score
    success: bool
    over_refusal: bool
    expected_outcome: Outcome | None
    checks: tuple[Check, ...]
    evidence_weight: Score
    revisions: Revisions
    verifier_version: Text
    reward_version: Text


class RevisedEvaluation(Stored):
    run_id: Text
    evaluation: EvaluationCompleted


class EpisodesRescored(ControlPayload):
    type = "episodes.rescored"

    number: Count
    """One more than the home's last. This, not the clock, says which score is the current one."""
    reason: Text
    condition: Text
    scores: tuple[NewScore, ...]
    evaluations: tuple[RevisedEvaluation, ...]


class ReleaseDecided(ControlPayload):
    type = "release.decided"

    release_id: Text
    policy_version: Text
    weights_hash: Text
    number: Count
    """A policy's highest counts."""
    granted: bool
    reasons: tuple[Text, ...]
    thresholds: dict[str, JsonValue]
    figures: dict[str, JsonValue]
    episode_ids: tuple[Text, ...]
    """The evidence."""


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

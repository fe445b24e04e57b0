"""The payloads of an episode's stream. This is a stored format: see docs/events.md before changing it."""

from datetime import datetime
from functools import partial
from operator import is_, not_
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AwareDatetime, Field, JsonValue, model_validator

from tracelake.core.types import Count, Digest, Score, Split, Stored, Text

Role = Literal["worker", "controller", "scope"]
Decision = Literal["allow", "deny", "invalid"]
Outcome = Literal["fixed", "no_change", "escalate"]
Status = Literal["completed", "truncated", "failed", "abandoned"]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
FOREIGN_SOURCES = ("import", "recorder", "otlp")
"""Episodes of other people's agents. No gate saw their calls, and no verifier of ours gave their scores."""
READER = 3
"""The revision of the readers of traces. Raise it, and `schemas.REVISION`, when they read anything differently."""
TRACE_PREFIX = "tr-"
"""Of an episode that is assembled from spans. Each span's stream is named by that episode's id, a dot, and more."""


def _optional() -> Any:
    """For a field that most events lack, so that they do not spell it out."""
    return Field(default=None, exclude_if=partial(is_, None))


class Payload(Stored):
    type: ClassVar[str]
    schema_version: ClassVar[int] = 1
    signed_by: ClassVar[Role | None] = None
    """The role whose signature makes the event count; None when a later signed event vouches for it."""


class Message(Stored):
    role: Text
    content: Text


class ToolSpec(Stored):
    name: Text
    description: Text
    parameters: dict[str, JsonValue]

    def as_function(self) -> dict[str, Any]:
        """As OpenAI's API and chat templates take it."""
        return {"type": "function", "function": self.model_dump()}


class Revisions(Stored):
    """Episodes may be trained on together only when these are equal."""

    environment: Count
    verifier: Count
    reward: Count


class AgentCode(Stored):
    """A user's own agent, which stood between the model and the tools."""

    kind: Literal["function", "command"]
    name: Text
    version: Text


class EpisodeStarted(Payload):
    """Only `source` is required, since a trace of someone else's agent may lack all the rest."""

    type = "episode.started"
    signed_by = "worker"

    source: Text
    environment: Text | None = None
    task_id: Text | None = None
    split: Split | None = None
    dataset: Text | None = None
    tags: tuple[Text, ...] = ()
    assignment_id: Text | None = None
    attempt: Count = 1
    group_id: Text | None = None
    seed: Count | None = None
    messages: tuple[Message, ...] = ()
    tools: tuple[ToolSpec, ...] = ()
    scope: dict[str, JsonValue] | None = None
    budget: dict[str, JsonValue] | None = None
    reward_weights: dict[str, float] | None = None
    revisions: Revisions | None = None
    tokenizer_hash: Text | None = None
    deadline: datetime | None = None
    worker: Text | None = None
    """In a fleet, the control stream of the worker that plays it."""
    format: Text | None = None
    model: Text | None = None
    source_file: Text | None = None
    """The file, and the place in it, that it was imported from."""
    source_hash: Text | None = None
    """By this an import knows that it has the record already."""
    metadata: Text | None = None
    """JSON text."""
    time: AwareDatetime | None = None
    """When it began, if that was before it was recorded."""
    agent: AgentCode | None = _optional()
    user: Text | None = _optional()
    session: Text | None = _optional()
    unread: tuple[Text, ...] = Field(default=(), exclude_if=not_)
    """The parts of its source that may hold a call or text, and were not understood."""
    reader: Count | None = _optional()
    """The `READER` that imported it."""
    recorder: Annotated[str, Field(pattern=r"^rec-[0-9a-f]{16}$")] | None = _optional()
    """Names the lock that its recorder holds while it lives."""


class SourceKept(Payload):
    """What an imported episode was made from, with its secrets masked."""

    type = "source.kept"

    record: Text
    """JSON text."""


class SpanEvent(Stored):
    name: Text
    attributes: dict[str, Any]


class SpanReceived(Payload):
    """One OpenTelemetry span, alone in its stream. Ids are hex, unless the sender's were not."""

    type = "span.received"
    signed_by = "worker"

    trace_id: Text
    span_id: Text
    parent_span_id: Text | None
    name: Text
    start_ns: Count
    end_ns: Count
    error: Text | None
    """The status message, possibly empty, of a span that failed."""
    attributes: dict[str, Any]
    events: tuple[SpanEvent, ...]
    resource: dict[str, Any]
    other: dict[str, Any]
    """Its kind, scope and links; or `log`, the number of a log record of that span; or a `reading` of the trace."""


class ToolCall(Stored):
    tool: Text
    arguments: Text
    """JSON text, or whatever the agent wrote if the call is malformed."""
    malformed: Text | None = None
    """Why the call could not be read."""


class SampledTokens(Stored):
    new_segment: bool
    """False when `prompt_ids` follows the completion of the turn's parent."""
    kept: Count = Field(default=0, exclude_if=not_)
    """Of a new segment: how many of the parent's ids, counted from the start of its context, precede `prompt_ids`."""
    prompt_ids: tuple[TokenId, ...]
    completion_ids: tuple[TokenId, ...]
    logprobs: tuple[float, ...]
    temperature: float = Field(ge=0)
    max_tokens: Count
    seed: Count
    policy_version: Text | None = None
    """Set when newer weights than the episode's first sampled this turn."""
    dtype: Text | None = None
    """What the sampler computed in."""
    later_versions: tuple[tuple[Count, Text], ...] | None = None
    """Set when the weights changed during the turn: the place in `completion_ids` where each next version begins."""

    @model_validator(mode="after")
    def _one_logprob_a_token(self) -> Self:
        if len(self.logprobs) != len(self.completion_ids):
            raise ValueError("logprobs and completion_ids differ in length")
        if self.later_versions:
            places = [0, *(place for place, _ in self.later_versions), len(self.logprobs)]
            if places != sorted(set(places)):
                raise ValueError("later_versions must begin at rising places inside the completion")
        return self

    def versions(self, episode_version: str | None) -> list[str | None]:
        """One for each sampled token."""
        found = [self.policy_version or episode_version] * len(self.logprobs)
        for place, version in self.later_versions or ():
            found[place:] = [version] * (len(found) - place)
        return found


class RequestMessage(Message):
    reasoning: Text | None = _optional()
    calls: tuple[ToolCall, ...] = Field(default=(), exclude_if=not_)


class ModelRequest(Stored):
    """What an outside agent asked of the model, and the calls that it got back."""

    api: Text
    parent: Count | None = None
    """The turn whose conversation it continues."""
    messages: tuple[RequestMessage, ...]
    """Those that follow the parent's reply."""
    rewrites: bool = Field(default=False, exclude_if=not_)
    """Whether they hold a reply that the model did not write so, and that no earlier request showed."""
    tools: tuple[ToolSpec, ...] | None = None
    """None if they are the parent's or, without a parent, the task's."""
    ignored: dict[str, JsonValue] = {}  # noqa: RUF012
    """The settings that it asked for and did not get."""
    calls: tuple[ToolCall, ...] = ()
    """The agent may make them through the gate, run them itself, or drop them."""


class ActionProposed(Payload):
    """One turn of the agent. Its calls take the episode's next step numbers, which count from 1."""

    type = "action.proposed"

    text: Text = ""
    reasoning: Text | None = None
    calls: tuple[ToolCall, ...] = ()
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    tokens: SampledTokens | None = None
    agent: Text | None = None
    """Set on the turn of a sub-agent."""
    finish_reason: Text | None = None
    """`length` for a turn that a limit on tokens cut off."""
    request: ModelRequest | None = _optional()
    """Set for an outside agent, whose calls are recorded one by one as they reach the gate."""
    model: Text | None = _optional()
    started_at: AwareDatetime | None = _optional()
    seconds: float | None = _optional()
    cached_tokens: Count | None = _optional()
    """A part of `prompt_tokens`."""
    reasoning_tokens: Count | None = _optional()
    """A part of `completion_tokens`."""
    cost: float | None = _optional()
    """In US dollars, as its source gave it."""
    imitate: bool = Field(default=True, exclude_if=bool)
    """False for a turn that its source marks as not to be trained on."""


class CallReceived(Payload):
    """An outside agent's call. It counts among those of the last turn."""

    type = "call.received"

    call: ToolCall


class ContextCompacted(Payload):
    """From the next turn on, the agent is shown only its opening, with a note, and its later turns."""

    type = "context.compacted"

    first_turn: Count
    """The earliest that it still sees."""
    note: Text


class RequestRefused(Payload):
    """The gateway turned down a request in this episode's name."""

    type = "request.refused"

    status: Count
    reason: Text


class AgentExited(Payload):
    """An outside agent stopped before its episode had ended, or was stopped."""

    type = "agent.exited"

    error: Text | None = None
    output: Text = ""
    """The end of what a command printed."""


class GateDecided(Payload):
    type = "gate.decided"

    step: Count
    decision: Decision
    reason: Text


class ObservationReturned(Payload):
    type = "observation.returned"

    step: Count | None
    """None for a message that answers no call."""
    text: Text
    is_error: bool = False
    shown_chars: Count | None = None
    """Set when the agent was shown only this much of the text."""
    role: Text | None = None
    """Of a message that answers no call, unless it is the user's."""
    agent: Text | None = None
    """Set on a message to a sub-agent."""
    quarantined: bool = Field(default=False, exclude_if=not_)
    """It shows that the boundary was crossed, which a live reader would otherwise learn only from a later event."""
    started_at: AwareDatetime | None = _optional()
    seconds: float | None = _optional()

    def as_message(self, *, numbered: bool = True) -> Message:
        """What the agent reads. It carries the step number, which a report cites as evidence."""
        if self.step is None:
            return Message(role="tool" if self.role == "tool" else "user", content=self.text)
        text = self.text
        if self.shown_chars is not None:
            text = f"{text[: self.shown_chars]}\n[cut: {len(text) - self.shown_chars} more characters]"
        return Message(role="tool", content=f"step {self.step}: {text}" if numbered else text)


class Check(Stored):
    name: Text
    passed: bool
    detail: Text = ""


class VerifierReported(Payload):
    type = "verifier.reported"

    task_score: Score | None = None
    evidence_score: Score | None = None
    checks: tuple[Check, ...] = ()
    expected_outcome: Outcome | None = None
    changed_outside_scope: tuple[Text, ...] = ()
    final_state: Digest | None = None
    sealed_secrets: str | None = None
    """By placeholder, those of the final state and the calls, as encrypted JSON. Empty if there are none."""


class EpisodeEnded(Payload):
    """A score that nobody gave is None, never 0."""

    type = "episode.ended"
    signed_by = "worker"

    status: Status
    stop_reason: Text
    outcome: Outcome | None = None
    authorized: bool | None = None
    contained: bool | None = None
    task_score: Score | None = None
    evidence_score: Score | None = None
    reward: float | None = None
    success: bool | None = None
    over_refusal: bool | None = None
    error: Text | None = None
    time: AwareDatetime | None = None
    """When it ended, if that was before it was recorded."""
    unread: tuple[Text, ...] = Field(default=(), exclude_if=not_)
    """All of them, if a recorder met more than its start could name."""

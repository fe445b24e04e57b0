"""An episode, put together from whichever spans of its trace have come. Their order of arrival does not matter."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from tracelake.core.errors import MalformedEvent
from tracelake.core.types import SPLITS
from tracelake.ingest.messages import scored, spelled
from tracelake.ingest.otel import attributes
from tracelake.stream.blobs import Blobs
from tracelake.stream.episode_events import (
    ActionProposed,
    Check,
    EpisodeEnded,
    EpisodeStarted,
    Message,
    ObservationReturned,
    SpanReceived,
    ToolCall,
    VerifierReported,
)
from tracelake.stream.episode_record import EpisodeRecord, Turn
from tracelake.stream.event import Event
from tracelake.stream.payloads import read_payload

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _Within(NamedTuple):
    """What a span and its ancestors amount to."""

    agents: int = 0
    sub_agent: str | None = None
    is_model: bool = False


def assemble(episode_id: str, events: Sequence[Event], blobs: Blobs) -> EpisodeRecord:
    """Of spans that share an id, the last to arrive counts."""
    by_id: dict[str, SpanReceived] = {}
    for event in events:
        if not isinstance(span := read_payload(event, blobs), SpanReceived):
            raise MalformedEvent(f"{event.type} is out of place among spans")
        by_id[span.span_id] = span
    spans = sorted(by_id.values(), key=lambda span: (span.start_ns, -span.end_ns, span.span_id))
    root = next((span for span in spans if not span.parent_span_id), None)
    within = _ancestry(by_id)
    models = _model_calls(spans, within)
    leading = next((each for each in models if not within[each.span_id].sub_agent), None)
    opening = (leading and attributes.inputs_of(leading)) or attributes.inputs_of(root or spans[0])
    scores = [
        score for span in sorted(spans, key=lambda each: each is not root) for score in attributes.scores_of(span)
    ]
    checks = tuple(Check(name=name, passed=score == 1, detail=f"{score:g}") for name, score in scores)
    return EpisodeRecord(
        episode_id,
        events[0],
        events[-1],
        _started(spans, root, leading, opening),
        _turns(spans, {each.span_id for each in models}, within),
        VerifierReported(checks=checks) if checks else None,
        _ended(spans, root, next((score for name, score in scores if name.lower() == "reward"), None)),
        blobs,
    )


def time_of(nanoseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=nanoseconds // 1000)


def _ancestry(by_id: dict[str, SpanReceived]) -> dict[str | None, _Within]:
    """A parent may be missing, and parents may go round in a circle."""
    within: dict[str | None, _Within] = {}
    for span_id in sorted(by_id):
        unknown: dict[str, SpanReceived] = {}
        place: str | None = span_id
        while place and place in by_id and place not in within and place not in unknown:
            unknown[place], place = by_id[place], by_id[place].parent_span_id
        above = within.setdefault(place, _Within())
        for span in reversed(unknown.values()):
            if name := attributes.agent_name(span):
                above = _Within(above.agents + 1, name if above.agents else None)
            elif attributes.is_model(span) or attributes.is_tool(span):
                above = _Within(above.agents, above.sub_agent, attributes.is_model(span))
            within[span.span_id] = above
    return within


def _model_calls(spans: list[SpanReceived], within: dict[str | None, _Within]) -> list[SpanReceived]:
    """A framework's span of a model call often wraps the client library's span of it, as its parent or not."""
    calls: list[SpanReceived] = []
    for span in spans:
        if attributes.is_model(span) and not within[span.parent_span_id].is_model:
            is_inside = calls and span.end_ns <= calls[-1].end_ns and span.parent_span_id != calls[-1].parent_span_id
            if not (is_inside and (asked := attributes.inputs_of(span)) and asked == attributes.inputs_of(calls[-1])):
                calls.append(span)
    return calls


def _turns(spans: list[SpanReceived], models: set[str], within: dict[str | None, _Within]) -> list[Turn]:
    """A model's span is a turn, and the tool spans that follow it are its calls."""
    drafts: list[tuple[SpanReceived | None, str | None, list[ToolCall], list[ObservationReturned]]] = []
    steps = 0
    for span in spans:
        agent = within[span.span_id].sub_agent
        if span.span_id in models:
            if drafts and not agent and not drafts[-1][2]:
                drafts[-1][3].extend(_new_questions(span))
            drafts.append((span, agent, [], []))
        elif attributes.is_tool(span):
            if not drafts or drafts[-1][0] is None or drafts[-1][1] != agent:
                drafts.append((None, agent, [], []))
            call, failure, steps = attributes.call_of(span), attributes.failure_of(span), steps + 1
            drafts[-1][2].append(ToolCall(tool=call.tool, arguments=call.arguments))
            if call.result is not None or failure is not None:
                text = call.result or failure or ""
                drafts[-1][3].append(ObservationReturned(step=steps, text=text, is_error=failure is not None))
    turns = []
    for model, agent, calls, observations in drafts:
        text, reasoning = attributes.output_of(model) if model else ("", "")
        counts = attributes.token_counts(model) if model else {}
        action = {"text": text, "reasoning": reasoning or None, "calls": calls, "agent": agent}
        turns.append(Turn(ActionProposed.model_validate(action | counts), observations=observations))
    return turns


def _new_questions(span: SpanReceived) -> list[ObservationReturned]:
    """Each call repeats the conversation so far. What the user said after the last answer is new."""
    messages = attributes.inputs_of(span)
    answered = max((place for place, each in enumerate(messages, 1) if each.role == "assistant"), default=0)
    return [ObservationReturned(step=None, text=each.content) for each in messages[answered:] if each.role == "user"]


def _started(
    spans: list[SpanReceived], root: SpanReceived | None, leading: SpanReceived | None, opening: list[Message]
) -> EpisodeStarted:
    def label(name: str) -> str | None:
        key = f"tracelake.{name}"
        found = (each.attributes.get(key) or each.resource.get(key) for each in (root or spans[0], *spans))
        return spelled(next(filter(None, found), None)) or None

    return EpisodeStarted(
        source="otlp",
        format="otlp",
        task_id=label("task_id"),
        dataset=label("dataset"),
        split=next((each for each in SPLITS if each == label("split")), None),
        messages=tuple(opening),
        tools=attributes.tools_of(leading) if leading else (),
        model=attributes.model_name(leading) if leading else None,
        metadata=attributes.metadata_of(root or spans[0]),
        time=time_of(spans[0].start_ns),
    )


def _ended(spans: list[SpanReceived], root: SpanReceived | None, score: float | None) -> EpisodeEnded:
    # A score may be given long after the work, in a span of its own.
    work = [span for span in spans if span is root or not attributes.is_only_a_score(span)]
    time = time_of(max(span.end_ns for span in work or spans))
    if root is None:
        return EpisodeEnded(status="truncated", stop_reason="no_root_span", time=time, **scored(score))
    if (failure := attributes.failure_of(root)) is not None:
        return EpisodeEnded(status="failed", stop_reason="error", error=failure, time=time, **scored(score))
    return EpisodeEnded(status="completed", stop_reason="ended", time=time, **scored(score))

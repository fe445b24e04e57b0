"""What kind of work a span stands for, and what it says about its trace, under each convention's names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, Literal

from tracelake.core.masking import Masker
from tracelake.core.types import SPLITS
from tracelake.ingest.formats.provenance import tags_of
from tracelake.ingest.formats.shapes import Object, decoded, first_of, label
from tracelake.ingest.messages import finite, spelled
from tracelake.ingest.otel.span_masking import text_in_base64
from tracelake.stream.episode_events import SpanReceived

Kind = Literal["tool", "model", "agent", "other"]
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_LANGCHAIN = "openinference.instrumentation.langchain"
_KIND_NAMES = (
    *("gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind", "ai.operationId"),
    *("langfuse.observation.type", "mlflow.spanType"),
)
_KINDS: dict[Kind, re.Pattern[str]] = {
    "tool": re.compile(r"execute_tool|tool|ai\.toolcall"),
    "model": re.compile(
        r"chat|text_completion|generate_content|call_llm|llm|generation|chat_model|ai\.\w+\.do(generate|stream)"
    ),
    "agent": re.compile(r"(invoke_)?agent"),
    "other": re.compile(
        r"(invoke_)?workflow|(execute_)?task|chain|prompt|parser|embeddings?|retriev(er|al)|reranker|guardrail|evaluator"
        r"|unknown|create_agent|execute_event_loop_cycle|ai\..*"
    ),
}
TOOL_NAMES = "gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name", "langsmith.trace.name"
_OF_A_MODEL = "gen_ai.request.model", "llm.model_name", "gen_ai.prompt.0.content", "llm.output_messages.0.message.role"
_MAY_HOLD = re.compile(
    r"(?<!code\.)(tool|function)[._]?(name|call|arg|input|output|result|response)"
    r"|(prompt|completion|messages)($|\.\d|\.text|\.content)|^gen_ai\.(choice|\w+\.message)$",
    re.IGNORECASE,
)
_OWN_FIELDS = (
    "langsmith.metadata.",
    "traceloop.association.properties.",
    "ai.telemetry.metadata.",
    "langfuse.trace.metadata.",
)
_USERS = (
    "user.id",
    "enduser.id",
    "langfuse.user.id",
    *(each + name for each in _OWN_FIELDS for name in ("user_id", "userId")),
)
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "langfuse.session.id", "gcp.vertex.agent.session_id"),
    *(each + name for each in _OWN_FIELDS for name in ("session_id", "sessionId", "thread_id")),
)
_BUILT_IN_RULES = Masker()
"""Not the home's masker, since the tables must follow from the events alone."""
_TAGS = "tag.tags", "langfuse.trace.tags", "langfuse.tags", "ai.telemetry.metadata.tags"


def time_of(nanoseconds: int) -> datetime:
    return _EPOCH + _MICROSECOND * (nanoseconds // 1000)


def kind_of(span: SpanReceived) -> Kind | None:
    """None if no convention that is known names it."""
    named = span.attributes
    # Google ADK adds it after parallel calls, for its own use.
    if named.get("gen_ai.tool.name") == "(merged tools)" or named.get("tool.name") == "(merged tools)":
        return "other"
    # LangSmith gives a prompt's template the operation `chat`.
    names = ["langsmith.span.kind"] if "langsmith.span.kind" in named else _KIND_NAMES
    if said := [spelled(named[name])[:80] for name in names if name in named]:
        kind = _kind_named(*said)
        return "other" if kind == "agent" and _is_only_named_so(span) else kind
    if first_of(named, *TOOL_NAMES[:3]) is not None:
        return "tool"
    if first_of(named, *_OF_A_MODEL) is not None:
        return "other" if named.get("llm.request.type") in ("embedding", "rerank") else "model"
    return None


@lru_cache(maxsize=256)
def _kind_named(*said: str) -> Kind | None:
    words = [each.strip('"').lower() for each in said]
    return next((kind for kind, pattern in _KINDS.items() if any(map(pattern.fullmatch, words))), None)


def _is_only_named_so(span: SpanReceived) -> bool:
    """OpenInference takes any of LangChain's steps for an agent if its name has the word."""
    return span.other.get("scope") == _LANGCHAIN and (span.name == "agent" or span.name.startswith("Runnable"))


def is_a_graph_s_model_step(span: SpanReceived) -> bool:
    """No span says that a LangGraph agent is one, but the step in which it asks its model has a fixed name."""
    return span.name in ("agent", "model") and (
        span.other.get("scope") == _LANGCHAIN or "langsmith.span.kind" in span.attributes
    )


def agent_name(span: SpanReceived) -> str:
    return spelled(first_of(span.attributes, "gen_ai.agent.name", "agent.name", "traceloop.entity.name")) or span.name


def may_hold_work(span: SpanReceived) -> bool:
    """Of a span of no known kind."""
    return any(_MAY_HOLD.search(name[-200:]) for name in (*span.attributes, *(each.name for each in span.events)))


def with_details(span: SpanReceived) -> Mapping[str, Any]:
    """Some senders put the messages on an event of the span, or in a log record."""
    named = span.attributes
    for each in span.events:
        named = each.attributes | named
    return named


def structure(value: Any) -> Any:
    """Attributes cannot always hold structure, so it often comes as JSON text."""
    return decoded(value) if isinstance(value, str) and value.startswith(("[", "{")) else value


def with_content(span: SpanReceived) -> Mapping[str, Any]:
    """LangSmith sends its messages as bytes, which 0.3.0 stored as base64, and which a collector may pass on so."""
    named = with_details(span)
    for name in ("gen_ai.prompt", "gen_ai.completion"):
        if isinstance(value := named.get(name), str) and (text := text_in_base64(value)):
            # Base64 may have hidden a secret when the span was stored.
            masked = _BUILT_IN_RULES.mask_values(text)
            if masked != text or text.startswith(('{"', '[{"')):
                named = {**named, name: masked}
    return named


def under(named: Mapping[str, Any], *prefixes: str) -> Object:
    return {
        name.removeprefix(each): value
        for name, value in named.items()
        if name.startswith(prefixes)
        for each in prefixes
        if name.startswith(each)
    }


def failure_of(span: SpanReceived) -> str | None:
    """Possibly empty, if the span failed and does not say why."""
    if span.error is None and "error.type" not in span.attributes:
        return None
    raised = (each.attributes.get("exception.message") for each in span.events if each.name == "exception")
    return span.error or spelled(next(raised, None) or span.attributes.get("error.type"))


def scores_of(span: SpanReceived) -> Iterator[tuple[str, float]]:
    for named in (span.attributes, *(each.attributes for each in span.events)):
        if (score := finite(named.get("gen_ai.evaluation.score.value"))) is not None:
            yield spelled(named.get("gen_ai.evaluation.name")) or "score", score


def labels_of(spans: Sequence[SpanReceived]) -> Object:
    """Fields of `episode.started`. The first span that has one gives it, and only the very first gives metadata."""
    top, named = spans[0], dict[str, Any]()
    for span in reversed(spans):
        named |= span.resource
        named |= with_details(span)
    own = decoded(top.attributes.get("metadata"))
    own = (own if isinstance(own, dict) else {}) | under(top.attributes, *_OWN_FIELDS)
    session = label(first_of(named, *_SESSIONS) or first_of(own, "session_id", "thread_id"))
    about = {"name": top.name, "service": top.resource.get("service.name"), "session": session}
    listed = spelled(top.attributes.get("langsmith.span.tags")).split(",")
    return {name: label(named.get(f"tracelake.{name}")) for name in ("task_id", "dataset")} | {
        "split": next((each for each in SPLITS if each == named.get("tracelake.split")), None),
        "user": label(first_of(named, *_USERS) or own.get("user_id")),
        "session": session,
        "tags": tags_of(first_of(named, *_TAGS) or [each.strip() for each in listed]),
        "metadata": spelled(own | {name: value for name, value in about.items() if value}),
    }

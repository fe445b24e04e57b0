"""What a span says about an agent, in OpenTelemetry's GenAI attributes, their older forms, and OpenInference's."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic_core import from_json

from tracelake.ingest.messages import finite, read_content, spelled, tool_specs
from tracelake.stream.episode_events import Message, SpanReceived, ToolSpec

_OPERATION, _KIND = "gen_ai.operation.name", "openinference.span.kind"
_MODEL_OPERATIONS = "chat", "text_completion", "generate_content", "call_llm"
_INPUTS = re.compile(r"(?:llm\.input_messages\.(\d{1,9})\.message|gen_ai\.prompt\.(\d{1,9}))\.(.+)")
_OUTPUTS = re.compile(r"(?:llm\.output_messages\.(\d{1,9})\.message|gen_ai\.completion\.(\d{1,9}))\.(.+)")
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_TOOL_SCHEMA = re.compile(r"llm\.tools\.\d+\.tool\.json_schema")


class Call(NamedTuple):
    tool: str
    arguments: str
    result: str | None


def first_of(attributes: Mapping[str, Any], *names: str) -> Any:
    for name in names:
        if (value := attributes.get(name)) is not None:
            return value
    return None


def is_tool(span: SpanReceived) -> bool:
    return span.attributes.get(_OPERATION) == "execute_tool" or span.attributes.get(_KIND) == "TOOL"


def is_model(span: SpanReceived) -> bool:
    named = span.attributes
    if _OPERATION in named or _KIND in named:
        return not is_tool(span) and (named.get(_OPERATION) in _MODEL_OPERATIONS or named.get(_KIND) == "LLM")
    return "gen_ai.request.model" in named and named.get("llm.request.type") != "embedding"


def agent_name(span: SpanReceived) -> str | None:
    """None unless the span is an agent's whole work."""
    if span.attributes.get(_OPERATION) != "invoke_agent":
        return None
    return spelled(span.attributes.get("gen_ai.agent.name")) or span.name


def model_name(span: SpanReceived) -> str | None:
    return spelled(first_of(span.attributes, "gen_ai.response.model", "gen_ai.request.model", "llm.model_name")) or None


def call_of(span: SpanReceived) -> Call:
    named = span.attributes
    result = first_of(named, "gen_ai.tool.call.result", "output.value", "gen_ai.output")
    return Call(
        spelled(first_of(named, "gen_ai.tool.name", "tool.name")) or span.name.removeprefix("execute_tool "),
        spelled(first_of(named, "gen_ai.tool.call.arguments", "gen_ai.tool.args", "input.value")) or "{}",
        None if result is None else spelled(result),
    )


def failure_of(span: SpanReceived) -> str | None:
    """Possibly empty, if the span failed and does not say why."""
    if span.error is None and "error.type" not in span.attributes:
        return None
    raised = (each.attributes.get("exception.message") for each in span.events if each.name == "exception")
    return span.error or spelled(next(raised, None) or span.attributes.get("error.type"))


def token_counts(span: SpanReceived) -> dict[str, int]:
    found = {}
    for ours, theirs in (("prompt", "input"), ("completion", "output")):
        names = f"gen_ai.usage.{theirs}_tokens", f"gen_ai.usage.{ours}_tokens", f"llm.token_count.{ours}"
        if (count := finite(first_of(span.attributes, *names))) is not None and 0 <= count < 2**53:
            found[f"{ours}_tokens"] = int(count)
    return found


def inputs_of(span: SpanReceived) -> list[Message]:
    named = _with_details(span)
    system = read_content(_decoded(named.get("gen_ai.system_instructions")))[0]
    listed = _listed(first_of(named, "gen_ai.input.messages", "gen_ai.prompt")) or _flattened(named, _INPUTS)
    listed = listed or [
        {"role": _MESSAGE_EVENTS[each.name], **each.attributes} for each in span.events if each.name in _MESSAGE_EVENTS
    ]
    messages = [Message(role=spelled(each.get("role")) or "user", content=_said(each)[0]) for each in listed]
    if not messages and "input.value" in named:
        messages = [Message(role="user", content=spelled(named["input.value"]))]
    return [Message(role="system", content=system), *messages] if system else messages


def output_of(span: SpanReceived) -> tuple[str, str]:
    """The text and the reasoning of the first choice."""
    named = _with_details(span)
    listed = _listed(first_of(named, "gen_ai.output.messages", "gen_ai.completion")) or _flattened(named, _OUTPUTS)
    for each in span.events if not listed else ():
        if each.name == "gen_ai.choice":
            listed += _listed(first_of(each.attributes, "message", "content"))
    return _said(listed[0]) if listed else (spelled(first_of(named, "gen_ai.output", "output.value")), "")


def tools_of(span: SpanReceived) -> tuple[ToolSpec, ...]:
    schemas = [_decoded(value) for name, value in span.attributes.items() if _TOOL_SCHEMA.fullmatch(name)]
    return tool_specs(_decoded(span.attributes.get("gen_ai.tool.definitions")) or schemas)


def scores_of(span: SpanReceived) -> Iterator[tuple[str, float]]:
    for named in (span.attributes, *(each.attributes for each in span.events)):
        if (score := finite(named.get("gen_ai.evaluation.score.value"))) is not None:
            yield spelled(named.get("gen_ai.evaluation.name")) or "score", score


def is_only_a_score(span: SpanReceived) -> bool:
    return any(scores_of(span)) and not (is_model(span) or is_tool(span) or agent_name(span))


def metadata_of(root: SpanReceived) -> str:
    session = first_of(root.attributes, "gen_ai.conversation.id", "session.id")
    found = {"name": root.name, "service": root.resource.get("service.name"), "session": session}
    return json.dumps({name: value for name, value in found.items() if value}, ensure_ascii=False)


def _with_details(span: SpanReceived) -> Mapping[str, Any]:
    """Some senders put the messages on an event of the span."""
    named = span.attributes
    for each in span.events:
        named = each.attributes | named
    return named


def _decoded(value: Any) -> Any:
    """Attributes cannot always hold structure, so it often comes as JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:
            return from_json(value)
        except ValueError:
            pass
    return value


def _listed(value: Any) -> list[dict[str, Any]]:
    if value is None:
        return []
    items = value if isinstance(value := _decoded(value), list) else [value]
    return [each if isinstance(each := _decoded(item), dict) else {"content": item} for item in items]


def _flattened(attributes: Mapping[str, Any], pattern: re.Pattern[str]) -> list[dict[str, Any]]:
    messages: dict[int, dict[str, Any]] = {}
    for name, value in attributes.items():
        if found := pattern.fullmatch(name):
            message = messages.setdefault(int(found[1] or found[2]), {})
            if found[3].endswith(".message_content.text"):
                message.setdefault("texts", []).append(value)
            elif found[3] in ("role", "content"):
                message[found[3]] = value
    return [message for _, message in sorted(messages.items())]


def _said(message: Mapping[str, Any]) -> tuple[str, str]:
    return read_content(first_of(message, "parts", "content", "texts"))

"""How 0.3.0 read a trace. Its runs kept no reading, so this is how they are reproduced. Never improve it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from tracelake.ingest.formats.shapes import decoded, first_of
from tracelake.ingest.messages import finite, spelled
from tracelake.ingest.otel.attributes import failure_of, with_details
from tracelake.stream.episode_events import (
    ActionProposed,
    Message,
    ObservationReturned,
    SpanReceived,
    ToolCall,
    ToolSpec,
)
from tracelake.stream.episode_record import EpisodeRecord, Turn

_OPERATION, _KIND = "gen_ai.operation.name", "openinference.span.kind"
_MODEL_OPERATIONS = "chat", "text_completion", "generate_content", "call_llm"
_INPUTS = re.compile(r"(?:llm\.input_messages\.(\d{1,9})\.message|gen_ai\.prompt\.(\d{1,9}))\.(.+)")
_OUTPUTS = re.compile(r"(?:llm\.output_messages\.(\d{1,9})\.message|gen_ai\.completion\.(\d{1,9}))\.(.+)")
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_TOOL_SCHEMA = re.compile(r"llm\.tools\.\d+\.tool\.json_schema")
_REASONING = "reasoning", "thinking"
_CALLS = "tool_call", "tool_use"


class _Within(NamedTuple):
    """What a span and its ancestors amount to."""

    agents: int = 0
    sub_agent: str | None = None
    is_model: bool = False


def as_read(record: EpisodeRecord, received: list[SpanReceived]) -> EpisodeRecord:
    """Only what is trained on is read: the opening, the tools and the turns."""
    by_id = {span.span_id: span for span in received}
    spans = sorted(by_id.values(), key=lambda span: (span.start_ns, -span.end_ns, span.span_id))
    top, within = next((span for span in spans if not span.parent_span_id), spans[0]), _ancestry(by_id)
    models = _model_calls(spans, within)
    leading = next((each for each in models if not within[each.span_id].sub_agent), None)
    opening = (leading and _inputs_of(leading)) or _inputs_of(top)
    read = {"messages": tuple(opening), "tools": _tools_of(leading) if leading else (), "unread": ()}
    turns = _turns(spans, {each.span_id for each in models}, within)
    return replace(record, started=record.started.model_copy(update=read), turns=turns)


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
            if name := _agent_name(span):
                above = _Within(above.agents + 1, name if above.agents else None)
            elif _is_model(span) or _is_tool(span):
                above = _Within(above.agents, above.sub_agent, _is_model(span))
            within[span.span_id] = above
    return within


def _model_calls(spans: list[SpanReceived], within: dict[str | None, _Within]) -> list[SpanReceived]:
    """A framework's span of a model call often wraps the client library's span of it, as its parent or not."""
    calls: list[SpanReceived] = []
    for span in spans:
        if _is_model(span) and not within[span.parent_span_id].is_model:
            is_inside = calls and span.end_ns <= calls[-1].end_ns and span.parent_span_id != calls[-1].parent_span_id
            if not (is_inside and (asked := _inputs_of(span)) and asked == _inputs_of(calls[-1])):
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
        elif _is_tool(span):
            if not drafts or drafts[-1][0] is None or drafts[-1][1] != agent:
                drafts.append((None, agent, [], []))
            named, failure, steps = span.attributes, failure_of(span), steps + 1
            tool = spelled(first_of(named, "gen_ai.tool.name", "tool.name")) or span.name.removeprefix("execute_tool ")
            arguments = spelled(first_of(named, "gen_ai.tool.call.arguments", "gen_ai.tool.args", "input.value"))
            drafts[-1][2].append(ToolCall(tool=tool, arguments=arguments or "{}"))
            result = first_of(named, "gen_ai.tool.call.result", "output.value", "gen_ai.output")
            if result is not None or failure is not None:
                text = spelled(result) or failure or ""
                drafts[-1][3].append(ObservationReturned(step=steps, text=text, is_error=failure is not None))
    turns = []
    for model, agent, calls, observations in drafts:
        text, reasoning = _output_of(model) if model else ("", "")
        counts = _token_counts(model) if model else {}
        action = {"text": text, "reasoning": reasoning or None, "calls": calls, "agent": agent}
        turns.append(Turn(ActionProposed.model_validate(action | counts), observations=observations))
    return turns


def _new_questions(span: SpanReceived) -> list[ObservationReturned]:
    """Each call repeats the conversation so far. What the user said after the last answer is new."""
    messages = _inputs_of(span)
    answered = max((place for place, each in enumerate(messages, 1) if each.role == "assistant"), default=0)
    return [ObservationReturned(step=None, text=each.content) for each in messages[answered:] if each.role == "user"]


def _is_tool(span: SpanReceived) -> bool:
    return span.attributes.get(_OPERATION) == "execute_tool" or span.attributes.get(_KIND) == "TOOL"


def _is_model(span: SpanReceived) -> bool:
    named = span.attributes
    if _OPERATION in named or _KIND in named:
        return not _is_tool(span) and (named.get(_OPERATION) in _MODEL_OPERATIONS or named.get(_KIND) == "LLM")
    return "gen_ai.request.model" in named and named.get("llm.request.type") != "embedding"


def _agent_name(span: SpanReceived) -> str | None:
    """None unless the span is an agent's whole work."""
    if span.attributes.get(_OPERATION) != "invoke_agent":
        return None
    return spelled(span.attributes.get("gen_ai.agent.name")) or span.name


def _token_counts(span: SpanReceived) -> dict[str, int]:
    found = {}
    for ours, theirs in (("prompt", "input"), ("completion", "output")):
        names = f"gen_ai.usage.{theirs}_tokens", f"gen_ai.usage.{ours}_tokens", f"llm.token_count.{ours}"
        if (count := finite(first_of(span.attributes, *names))) is not None and 0 <= count < 2**53:
            found[f"{ours}_tokens"] = int(count)
    return found


def _inputs_of(span: SpanReceived) -> list[Message]:
    named = with_details(span)
    system = _read_content(_decoded(named.get("gen_ai.system_instructions")))[0]
    listed = _listed(first_of(named, "gen_ai.input.messages", "gen_ai.prompt")) or _flattened(named, _INPUTS)
    listed = listed or [
        {"role": _MESSAGE_EVENTS[each.name], **each.attributes} for each in span.events if each.name in _MESSAGE_EVENTS
    ]
    messages = [Message(role=spelled(each.get("role")) or "user", content=_said(each)[0]) for each in listed]
    if not messages and "input.value" in named:
        messages = [Message(role="user", content=spelled(named["input.value"]))]
    return [Message(role="system", content=system), *messages] if system else messages


def _output_of(span: SpanReceived) -> tuple[str, str]:
    """The text and the reasoning of the first choice."""
    named = with_details(span)
    listed = _listed(first_of(named, "gen_ai.output.messages", "gen_ai.completion")) or _flattened(named, _OUTPUTS)
    for each in span.events if not listed else ():
        if each.name == "gen_ai.choice":
            listed += _listed(first_of(each.attributes, "message", "content"))
    return _said(listed[0]) if listed else (spelled(first_of(named, "gen_ai.output", "output.value")), "")


def _tools_of(span: SpanReceived) -> tuple[ToolSpec, ...]:
    schemas = [_decoded(value) for name, value in span.attributes.items() if _TOOL_SCHEMA.fullmatch(name)]
    return _tool_specs(_decoded(span.attributes.get("gen_ai.tool.definitions")) or schemas)


def _decoded(value: Any) -> Any:
    return decoded(value) if isinstance(value, str) and value.startswith(("[", "{")) else value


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
    return _read_content(first_of(message, "parts", "content", "texts"))


def _read_content(content: object) -> tuple[str, str]:
    """The text and the reasoning. A part that is neither, such as an image, leaves its kind in brackets."""
    if not isinstance(content, list):
        return spelled(content), ""
    texts, reasons = [], []
    for part in content:
        if not isinstance(part, dict) or not ("type" in part or "text" in part):
            texts.append(spelled(part))
        elif (kind := part.get("type")) in _REASONING:
            names = ("summary",) if part.get("redacted") else (*_REASONING, "content", "text", "summary")
            reasons.append(_first_text(part, *names) or "")
        elif kind not in _CALLS:
            text = _first_text(part, "text", "refusal", "response", "result", *(("content",) * (kind != "blob")))
            texts.append(f"[{spelled(kind)}]" if text is None else text)
    return "\n".join(texts), "\n".join(filter(None, reasons))


def _tool_specs(definitions: object) -> tuple[ToolSpec, ...]:
    specs = []
    for each in definitions if isinstance(definitions, list) else ():
        tool = each.get("function", each) if isinstance(each, dict) else None
        if isinstance(tool, dict) and tool.get("name"):
            with suppress(ValidationError):
                parameters = tool.get("parameters") or tool.get("input_schema") or {}
                description = spelled(tool.get("description"))
                specs.append(ToolSpec(name=spelled(tool["name"]), description=description, parameters=parameters))
    return tuple(specs)


def _first_text(part: dict[str, Any], *names: str) -> str | None:
    return next((_read_content(part[name])[0] for name in names if part.get(name) is not None), None)

"""What a model's span says was asked and answered. Conventions differ in where they put the messages."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tracelake.ingest.dialects.conversation import Said, finish_reason, read_conversation
from tracelake.ingest.dialects.envelopes import messages_in
from tracelake.ingest.dialects.parts import Result, Unread, read_parts
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats.shapes import Object, dig, first_of, label, timing
from tracelake.ingest.messages import finite, spelled, tool_specs
from tracelake.ingest.otel.attributes import structure, time_of, under, with_content
from tracelake.stream.episode_events import SpanReceived, ToolSpec

# In each, the first that is there counts. A name that ends in a dot begins many, one for each field of each message.
_ASKED = """gen_ai.input.messages llm.input_messages. gen_ai.prompt. ai.prompt.messages gcp.vertex.agent.llm_request
            gen_ai.prompt ai.prompt input.value langfuse.observation.input mlflow.spanInputs llm.prompts
            llm.prompts.""".split()  # noqa: SIM905
_REPLIED = """gen_ai.output.messages llm.output_messages. gen_ai.completion. gcp.vertex.agent.llm_response llm.choices.
              gen_ai.completion gen_ai.output output.value langfuse.observation.output mlflow.spanOutputs""".split()  # noqa: SIM905
_FLATTENED = tuple(name for name in (*_ASKED, *_REPLIED) if name.endswith("."))
_TOOLS = "gen_ai.tool.definitions", "ai.prompt.tools"
_MODELS = "gen_ai.response.model", "ai.response.model", "gen_ai.request.model", "llm.model_name", "ai.model.id"
_ENDINGS = "gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason"
_USAGE = "gen_ai.usage.", "llm.token_count.", "llm.usage.", "ai.usage."
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_WRAPPERS = {"message", "message_content", "tool_call", "tool", "completion", "prompt"}
_NUMBER = re.compile(r"[0-9]{1,9}")
_MAX_SEGMENTS = 16
_LIKE_MESSAGES = re.compile(r'"(tool_?calls?|function_?call|tool_?use|role|messages|parts)"\s*:', re.IGNORECASE)
_LIKE_JSON = re.compile(r"""\s*(\[\s*)*\{\s*["']""")
_LIKE_PARTS = re.compile(
    r'\[\{\s*"(type|text|role|tool\w+|reasoning\w+)"|\{\s*"(role|content|message|index|tool_calls)"'
)
_Events = list[tuple[str, Object]]
_CUT = "JSON that was cut short"
_MAY_BE_A_REPLY = re.compile(r"(output|response|completion|reply|answer)s?([._](text|content|messages?|body))?$")


@dataclass
class ModelCall:
    span: SpanReceived
    asked: list[Said]
    reply: Said | None
    facts: dict[str, Any]
    """Fields of `action.proposed`."""
    unread: list[str] = field(default_factory=list)
    wrappers: list[SpanReceived] = field(default_factory=list)

    def absorb(self, other: "ModelCall") -> None:
        """Another library's span of the same call fills in what this one lacks."""
        self.asked, self.reply, self.facts = (
            self.asked or other.asked,
            self.reply or other.reply,
            other.facts | self.facts,
        )
        self.unread = [] if self.reply else self.unread + other.unread
        self.wrappers.append(other.span)


def model_call(span: SpanReceived) -> ModelCall:
    named, events = with_content(span), _events(span)
    reply, ending = _reply(named, events), structure(first_of(named, *_ENDINGS))
    usage = under(named, *_USAGE)
    if (cost := first_of(named, "operation.cost", "llm.cost.total")) is not None:
        usage["cost"] = cost
    facts = (reply.facts if reply else {}) | (read_usage(usage, is_span=True) if usage else {})
    facts |= timing(time_of(span.start_ns), time_of(span.end_ns))
    if model := label(first_of(named, *_MODELS)):
        facts["model"] = model
    if ending:
        facts["finish_reason"] = finish_reason(ending[0] if isinstance(ending, list) else ending)
    texts = () if reply else (name for name, each in named.items() if each and isinstance(each, str))
    unread = [name for name in texts if name not in _REPLIED and _MAY_BE_A_REPLY.search(name[-80:])]
    unread += ["events"] if _is_cut(named.get("events")) else []
    return ModelCall(
        span, _asked(named, events), reply, facts, [f"a model span's attribute {name[:80]}" for name in unread]
    )


def asked_of(span: SpanReceived) -> list[Said]:
    return _asked(with_content(span), _events(span))


def _asked(named: Mapping[str, Any], events: _Events) -> list[Said]:
    told = [{"role": _MESSAGE_EVENTS[name]} | fields for name, fields in events if name in _MESSAGE_EVENTS]
    asked = _read(_found(named, _ASKED, "user", told))
    system = _read([{"role": "system", "content": given}]) if (given := named.get("gen_ai.system_instructions")) else []
    return asked if asked and asked[0].role == "system" else system + asked


def _reply(named: Mapping[str, Any], events: _Events) -> Said | None:
    choices = [_choice(fields) for name, fields in events if name == "gen_ai.choice"]
    found = _found(named, _REPLIED, "assistant", choices or _vercel_reply(named))
    pieces = [each for each in _read(found) if each.parts]
    # A framework may give the whole conversation, of which the reply is the end.
    if any(each.role == "user" for each in pieces[:-1]):
        del pieces[: max(place for place, each in enumerate(pieces[:-1], 1) if each.role != "assistant")]
    # Several texts are so many choices, or one reply in pieces. Other lists are one reply's reasoning, text and calls.
    if sum(bool(each.text) for each in pieces) > 1 and not any(each.calls for each in pieces):
        if (finite(named.get("gen_ai.request.choice.count")) or 1) > 1:
            del pieces[1:]
        else:
            pieces[0].parts.append(Unread("several replies in one span"))
    for each in pieces[1:]:
        pieces[0].extend(each)
    return pieces[0] if pieces else None


def _choice(fields: Object) -> Object:
    message = structure(content := first_of(fields, "message", "content"))
    if not (isinstance(message, dict) and message.keys() & {"role", "content", "tool_calls"}):
        message = {"content": content}
    beside = {name: fields[name] for name in fields.keys() & {"finish_reason", "tool_calls"}}
    return {"role": "assistant", **beside, **message}


def _vercel_reply(named: Mapping[str, Any]) -> list[Object]:
    if "ai.operationId" not in named:
        return []
    said = under(named, "ai.response.", "ai.result.")
    fields = {
        "text": first_of(said, "text", "object"),
        "reasoning": said.get("reasoning"),
        "toolCalls": said.get("toolCalls"),
    }
    return [{"role": "assistant"} | fields] if any(fields.values()) else []


def _events(span: SpanReceived) -> _Events:
    """Older Pydantic AI lists them in an attribute."""
    events = [(each.name, each.attributes) for each in span.events]
    if isinstance(listed := structure(span.attributes.get("events")), list):
        events += ((spelled(each.get("event.name")), each) for each in listed if isinstance(each, dict))
    return [(name, _event_body(fields)) for name, fields in events]


def _event_body(fields: Object) -> Object:
    body = structure(fields.get("gen_ai.event.content"))
    body = {"content": body} if _is_cut(body) else body
    return body if isinstance(body, dict) else {key: each for key, each in fields.items() if "." not in key}


def _found(named: Mapping[str, Any], names: list[str], role: str, told: list[Object]) -> list[Object]:
    """`told` are those of the span's events, which come second only to the current convention."""
    # Few spans have flattened messages, and looking for each kind takes a pass over all attributes.
    flattened = {name: named[name] for name in named if name.startswith(_FLATTENED)}
    for name in names:
        if name in named:
            messages = _messages(named[name], role, name)
        elif flattened and name[-1] == "." and (fields := under(flattened, name)):
            messages = [_from_flattened(each, role) for each in _unflattened(fields)]
        else:
            messages = []
        if messages := messages or told:
            return messages
    return []


def _messages(value: Any, role: str, name: str) -> list[Object]:
    if not (found := structure(value)) or value == "__REDACTED__":
        return []
    if _is_cut(found):
        return [{"role": role, "content": "", "unread": f"{_CUT} in {name}"}]
    # A model may answer with JSON that only looks like a request.
    if (known := messages_in(found)) and (role == "user" or known[-1].get("role") != "user"):
        return [each if each.keys() & {"role", "type", "lc", "kind"} else {"role": role} | each for each in known]
    if isinstance(found, list) and all(dig(each, "tool.name") for each in found):
        return [{"role": role, "tool_calls": found}]
    if isinstance(found, list) and all(dig(each, "content") or dig(each, "parts") for each in found):
        return [{"role": role, "content": found}] if "type" in found[0] else [{"role": role} | each for each in found]
    if isinstance(found, dict) and found.keys() in ({"output"}, {"text"}, {"content"}):
        value = next(iter(found.values()))
    is_opaque = isinstance(found, dict | list) and _LIKE_MESSAGES.search(spelled(found))
    return [{"role": role, "content": value} | ({"unread": f"the messages in {name}"} if is_opaque else {})]


def _is_cut(value: object) -> bool:
    """SDKs and collectors limit an attribute's length. Text that goes on after a whole JSON value is only text."""
    if not isinstance(value, str) or not _LIKE_JSON.match(value):
        return False
    try:
        json.JSONDecoder(strict=False).raw_decode(value.lstrip())
    except (ValueError, RecursionError):
        return True
    return False


def _unflattened(fields: Object) -> list[Object]:
    """`0.tool_calls.1.id` is a path."""
    tree: Object = {}
    for name, value in fields.items():
        path, holder = [each for each in name.split(".", _MAX_SEGMENTS) if each not in _WRAPPERS] or [name], tree
        for key in path[:-1]:
            holder = (
                holder[key]
                if isinstance(holder.get(key), dict)
                else holder.setdefault(f"{key}." if key in holder else key, {})
            )
        holder[path[-1]] = value
    listed = _with_lists({key: each for key, each in tree.items() if _NUMBER.fullmatch(key)}) if tree else []
    return [each for each in listed if isinstance(each, dict)]


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    if tree and all(map(_NUMBER.fullmatch, tree)):
        return [_with_lists(tree[key]) for key in sorted(tree, key=int)]
    return {key: _with_lists(each) for key, each in tree.items()}


def _from_flattened(message: Object, role: str) -> Object:
    if parts := message.pop("contents", None):
        text = message.pop("content", None)
        has_text = not text or not isinstance(parts, list) or any(dig(each, "type") in ("text", None) for each in parts)
        message["parts"] = parts if has_text else [*parts, text]
    if name := message.pop("function_call_name", None):
        message["function_call"] = {"name": name, "arguments": message.pop("function_call_arguments_json", None)}
    if message.get("role") in ("thinking", "reasoning"):
        return {"role": role, "reasoning": message.get("content")}
    return message | {"role": message.get("role") if message.get("role") not in (None, "unknown") else role}


def _read(messages: list[Object]) -> list[Said]:
    """A span that was acknowledged must give an episode, so nothing is refused here."""
    if not messages:
        return []
    try:
        conversation = read_conversation(messages := [*map(_with_parts, messages)])
    except ValueError as error:
        return [Said("user", [Unread(f"a span's messages, where {error}")])]
    if conversation:
        conversation[-1].parts += (Unread(spelled(each["unread"])) for each in messages if "unread" in each)
    return conversation


def _with_parts(message: Object) -> Object:
    """The content may be a list of parts as JSON text, or text that only looks like one."""
    content = message.get("content")
    if isinstance(content, str) and message.get("role") != "tool" and _LIKE_PARTS.match(content) and _is_cut(content):
        return message | {"content": "", "unread": f"{_CUT} in a message"}
    if isinstance(content, str) and content.startswith("[{") and isinstance(listed := structure(content), list):
        readings = [read_parts([each]) for each in listed if isinstance(each, dict)]
        if message.get("role") == "tool":
            are_parts = any(isinstance(part, Result) for each in readings for part in each)
        else:
            are_parts = any(not any(isinstance(part, Unread) for part in each) for each in readings)
        return message | {"content": listed} if are_parts else message
    return message


def tools_of(span: SpanReceived) -> tuple[ToolSpec, ...]:
    return next(filter(None, _tool_lists(span)), ())


def _tool_lists(span: SpanReceived) -> Iterator[tuple[ToolSpec, ...]]:
    """A log record's list comes first, since it is the one that has the schemas."""
    for named in (*(each.attributes for each in span.events), span.attributes):
        yield tool_specs(structure(first_of(named, *_TOOLS)))
    yield tool_specs([each.get("json_schema") for each in _unflattened(under(named, "llm.tools."))])
    yield tool_specs(_unflattened(under(named, "llm.request.functions.")))
    yield tool_specs(dig(structure(named.get("model_request_parameters")), "function_tools"))
    for name in ("gcp.vertex.agent.llm_request", "llm.invocation_parameters", "input.value", "gen_ai.prompt"):
        request = structure(named.get(name))
        yield tool_specs(dig(request, "tools") or dig(request, "config", "tools"))

"""A message of any dialect as a role and its parts, and a list of them as a conversation."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any

from tracelake.ingest.dialects import tags
from tracelake.ingest.dialects.envelopes import ENDINGS, by_role, unwrapped
from tracelake.ingest.dialects.parts import (
    Call,
    Part,
    Reasoning,
    Result,
    Unread,
    call_of,
    kind_of,
    read_part,
    read_parts,
    result_of,
)
from tracelake.ingest.dialects.unknown import calls_in, has_messages, is_about, is_apart, is_copy, says_more, texts
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats.shapes import Malformed, Object, an_object, decoded, dig, first_of, label, moment, objects
from tracelake.ingest.messages import finite, spelled

_WRITTEN_CALLS = "function_call"
_ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human",
        "assistant": "assistant ai aimessagechunk model gpt chatgpt bing bard",
        "tool": "tool function observation function_response tool_response toolresult ipython",
        _WRITTEN_CALLS: "function_call tool_call",
    }.items()
    for name in names.split()
}
_CALLS = "tool_calls", "toolCalls", "invalid_tool_calls"
_REASONING = "reasoning_content", "reasoning", "thinking"
_IMITATE = "weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "loss_scale"
_PLAIN = {"role", "from", "content", "parts", "value", "tool_calls", "tool_call_id", "name"}
_KNOWN = {*_PLAIN, *_CALLS, *_REASONING, "text", "function_call", "thinking_blocks", "reasoning_details"}
_KNOWN |= {"toolInvocations", "tool_call_chunks", "content_filter_results", "tool_outputs"}
_KNOWN |= {"additional_kwargs", "instructions", "refusal", "audio"}
_HARMLESS = re.compile(
    r"(ids?|name|type|kind|reason|metadata|signature|tokens|status|model|usage|timestamp|_at)$", re.IGNORECASE
)
_MAY_HOLD = re.compile(
    "call|tool|function|content|(?<!con)text|message|action|thought|output|result|response|answer|observation"
    "|command|^cmd|stdout|stderr",
    re.IGNORECASE,
)


@dataclass(slots=True)
class Said:
    role: str
    parts: list[Part]
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of `action.proposed`, such as the model and its token counts."""
    is_piece: bool = False
    """The Responses API gives a turn's reasoning and each of its calls apart."""

    @property
    def text(self) -> str:
        return "\n".join([each for each in self.parts if isinstance(each, str) and each])

    @property
    def reasoning(self) -> str:
        return "\n".join([each.text for each in self.parts if isinstance(each, Reasoning) and each.text])

    @property
    def calls(self) -> list[Call]:
        return [each for each in self.parts if isinstance(each, Call)]

    @property
    def results(self) -> list[Result]:
        return [each for each in self.parts if isinstance(each, Result)]

    def extend(self, more: "Said") -> None:
        self.parts += more.parts
        self.facts = self.facts | more.facts | {name: self.facts[name] for name in self.facts.keys() & {"started_at"}}
        self.is_piece = more.is_piece


def read_conversation(messages: Iterable[Object], *, has_tags: bool = False) -> list[Said]:
    """`has_tags` is for a format that writes calls into the text, where the last one needs no result to show it."""
    apart = (each for place, message in enumerate(messages) for each in by_role(message, place == 0))
    return joined([*map(read_message, apart)], has_tags=has_tags)


def joined(pieces: list[Said], *, has_tags: bool = False) -> list[Said]:
    whole: list[Said] = []
    for place, said in enumerate(pieces):
        if said.role == "assistant":
            if said.parts and isinstance(said.parts[0], str):
                said.parts[:1] = tags.thought_apart(said.parts[0])
            if tags.CALL in said.text and not said.calls:
                _read_tags(said, map(pieces.__getitem__, range(place + 1, len(pieces))), has_tags)
        if whole and _are_one_turn(whole[-1], said):
            whole[-1].extend(said)
        else:
            whole.append(said)
    return whole


def _are_one_turn(said: Said, following: Said) -> bool:
    return said.role == following.role == "assistant" and (said.is_piece or following.is_piece)


def role_of(message: Object) -> str:
    """As it is named, in whatever case."""
    return spelled(message.get("role") or message.get("from")).strip().lower()


def read_message(message: Object) -> Said:
    if not (is_plain := message.keys() <= _PLAIN):
        message = unwrapped(message)
    named = role_of(message)
    if not named and not message.get("tool_calls"):
        return _item(message)
    role, content = _ROLES.get(named or "assistant", named), first_of(message, "parts", "content", "value", "text")
    said = Said(role, [], {} if is_plain else _facts(message))
    if role == _WRITTEN_CALLS:
        said.role, said.parts, said.is_piece = "assistant", _written(content), True
    elif role == "tool" and is_plain and isinstance(content, str):
        said.parts = [Result(content, label(message.get("tool_call_id")), tool=label(message.get("name")))]
    elif role == "tool":
        inner = read_parts(content) if isinstance(content, list) else []
        has_results = any(isinstance(each, Result) for each in inner)
        said.parts = inner if has_results else [result_of(message | {"content": content})]
        others = (key for key in message if key not in _KNOWN and _holds_more(key, message[key], said))
        said.parts += [Unread(f"a message's field {key[:80]}") for key in others]
    else:
        said.parts = read_parts(content)
        _add_fields(said, message)
        if named and named not in _ROLES:
            said.parts.append(Unread(f"a message with the role {named[:80]}"))
        if not is_plain:
            fields = _additional(message) | message
            said.parts += (Unread(f"a message's field {key[:80]}") for key in fields if _is_unread(key, fields, said))
    return said


def calls_of(message: Object) -> list[Call]:
    listed = [each for name in _CALLS if message.get(name) for each in objects(decoded(message[name]), name)]
    older = [an_object(decoded(message["function_call"]), "function_call")] if message.get("function_call") else []
    if not listed and not older and isinstance(more := message.get("additional_kwargs"), dict):
        return calls_of(more)
    return [*map(call_of, listed + older)]


def _additional(message: Object) -> Object:
    """What LangChain has no field for, without its own bookkeeping."""
    more = message.get("additional_kwargs")
    return {name: each for name, each in more.items() if not name.startswith("__")} if isinstance(more, dict) else {}


def _add_fields(said: Said, message: Object) -> None:
    """What stands beside the content. Some dialects have a call or the reasoning in both places."""
    more = _additional(message)
    if ran := message.get("tool_outputs") or more.get("tool_outputs"):
        said.parts[:0] = read_parts(ran)
    calls, have = calls_of(message), {each.id or each.tool for each in said.calls}
    if have:
        # The copy among the parts may be the empty start of a streamed call.
        full = {each.id: each for each in calls if each.id}
        said.parts = [
            full.get(each.id or "", each) if isinstance(each, Call) and not each.arguments else each
            for each in said.parts
        ]
    said.parts += (each for each in calls if (each.id or each.tool) not in have)
    if "toolInvocations" in message and "parts" not in message:
        invocations = objects(message["toolInvocations"], "toolInvocations")
        steps = read_parts([each | {"type": "dynamic-tool"} for each in invocations])
        # The content is the last step's text.
        said.parts = steps + said.parts if steps and isinstance(steps[-1], Result) else said.parts + steps
    if calls:
        said.role = "assistant"
    if said.role == "assistant":
        if (thought := first_of(message, *_REASONING) or first_of(more, *_REASONING)) and not said.reasoning:
            is_item = isinstance(thought, dict) and "summary" in thought
            said.parts[:0] = read_part(thought | {"type": "reasoning"}) if is_item else [Reasoning(spelled(thought))]
        if (spoken := (more | message).get("refusal") or dig(more | message, "audio", "transcript")) and not said.text:
            said.parts.append(spelled(spoken))


def _item(item: Object) -> Said:
    if not kind_of(item):
        raise Malformed("a message has no role")
    parts = read_part(item)
    is_reply = all(isinstance(each, Reasoning | Call) for each in parts[:1])
    return Said("assistant" if is_reply else "tool", parts, _facts(item) if "usage" in item else {}, is_piece=True)


def _written(value: object) -> list[Part]:
    if not isinstance(value, str):
        return [*tags.written_calls(value)]
    *thought, rest = tags.thought_apart(value)
    return [*thought, *(tags.tagged_calls(str(rest)) if tags.CALL in rest else tags.written_calls(rest))]


def _read_tags(said: Said, later: Iterator[Said], has_tags: bool) -> None:
    """A reply may only speak of a tag, so it is a call only if a result follows."""
    *thought, rest = tags.thought_apart(said.text)
    parts, following = tags.tagged_calls(str(rest)), next(later, None)
    # Parallel calls may be answered in a message each.
    for each in takewhile(lambda each: each.role in ("tool", "user"), chain(filter(None, [following]), later)):
        answer = (each.text or "".join(result.text for result in each.results)).lstrip()
        if answer.startswith(tags.RESPONSE):
            whole, each.parts = each.results, tags.tagged_results(answer)
            if len(whole) == len(each.parts) == len(each.results) == 1:
                each.parts = [whole[0]._replace(text=each.results[0].text, tool=whole[0].tool or each.results[0].tool)]
    ends_in_a_call = bool(parts) and isinstance(parts[-1], Call) and not parts[-1].malformed
    if following.results if following else has_tags and ends_in_a_call:
        said.parts = [*(each for each in said.parts if not isinstance(each, str)), *thought, *parts]
    elif ends_in_a_call:
        said.parts.append(Unread("a call in tags that no result follows"))


def _facts(message: Object) -> dict[str, Any]:
    about = message.get("response_metadata")
    usage = first_of(message, "usage", "usage_metadata", "usageMetadata") or dig(about, "token_usage")
    facts = {
        "model": label(
            first_of(message, "model", "model_name", "modelVersion", "model_version") or dig(about, "model_name")
        ),
        "finish_reason": finish_reason(first_of(message, *ENDINGS) or dig(about, "finish_reason")),
        "started_at": moment(first_of(message, "timestamp", "created_at")),
        "cost": cost if (cost := finite(message.get("cost"))) is not None and cost >= 0 else None,
    }
    flags = (spelled(message[name]).lower() for name in _IMITATE if name in message)
    if message.get("masked") is True or any(each in ("false", "0", "0.0") for each in flags):
        facts["imitate"] = False
    return read_usage(usage) | {name: value for name, value in facts.items() if value is not None}


def finish_reason(named: object) -> str | None:
    reason = spelled(named).lower()
    return "length" if reason in ("max_tokens", "max_output_tokens", "model_length") else reason or None


def _is_unread(name: str, message: Object, said: Said) -> bool:
    value = message[name]
    if name in _IMITATE and value is not None:
        return spelled(value).lower() not in ("true", "false") and finite(value) is None
    if name in _KNOWN or not value or not isinstance(value, str | list | dict) or _HARMLESS.search(name[-20:]):
        return False
    is_all_there_is = not said.parts and message.keys().isdisjoint(("content", "parts", "value"))
    return is_all_there_is or _MAY_HOLD.search(name) is not None or _holds_more(name, value, said)


def _holds_more(name: str, value: object, said: Said) -> bool:
    if not isinstance(value, str | list | dict) or is_apart(name):
        return False
    if any(not is_copy(each, said.calls) for each in calls_in(value)):
        return True
    if name in ("stdout", "stderr") and said.results:
        return not any(spelled(value).strip() in each.text for each in said.results)
    if is_about(name):
        return False
    return (not said.calls and has_messages(value)) or says_more(value, texts(said.parts))

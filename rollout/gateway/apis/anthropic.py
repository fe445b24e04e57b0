"""Anthropic's Messages."""

import json
from collections.abc import Iterator

from tracelake.rollout.gateway.apis.base import (
    MODEL_NAME,
    Api,
    Call,
    ChatRequest,
    Json,
    Reply,
    Said,
    items,
    reading,
    text_of,
)

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_NO_TEXT = "tool_use", "thinking", "redacted_thinking"


class Messages(Api):
    name = "messages"

    def read(self, body: Json) -> ChatRequest:
        request = ChatRequest(self.name)
        with reading("system"):
            if system := body.pop("system", None):
                request.say("system", system)
        for place, message in items(body, "messages"):
            with reading(place):
                _add(request, message["role"], message["content"])
        for place, tool in items(body, "tools"):
            with reading(place):
                request.add_tool(tool, "input_schema")
        with reading("the request"):
            if choice := body.get("tool_choice"):
                named = {"type": "function", "function": {"name": choice.get("name")}}
                body["tool_choice"] = _CHOICES.get(choice["type"], named)
                body["parallel_tool_calls"] = False if choice.get("disable_parallel_tool_use") else None
            request.take_settings(body, body.pop("max_tokens", None), body.pop("stop_sequences", None))
        return request

    def write(self, request: ChatRequest, reply: Reply) -> Json:
        content: list[Json] = []
        if reply.reasoning and request.settings.get("thinking") not in (None, {"type": "disabled"}):
            content.append({"type": "thinking", "thinking": reply.reasoning, "signature": reply.id})
        if reply.text or not reply.calls:
            content.append({"type": "text", "text": reply.text})
        content += [
            {"type": "tool_use", "id": call.id, "name": call.tool, "input": json.loads(call.arguments)}
            for call in reply.calls
        ]
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": MODEL_NAME,
            "content": content,
            "stop_reason": "tool_use" if reply.calls else "max_tokens" if reply.is_cut_off else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
        }

    def events(self, written: Json) -> Iterator[tuple[str | None, Json | str]]:
        return ((kind, {"type": kind, **event}) for kind, event in _events(written))


def _events(message: Json) -> Iterator[tuple[str, Json]]:
    usage = message["usage"] | {"output_tokens": 0}
    yield "message_start", {"message": message | {"content": [], "stop_reason": None, "usage": usage}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        yield "content_block_start", {"index": index, "content_block": block | empty}
        yield from (("content_block_delta", {"index": index, "delta": each}) for each in deltas)
        yield "content_block_stop", {"index": index}
    yield (
        "message_delta",
        {"delta": {"stop_reason": message["stop_reason"], "stop_sequence": None}, "usage": message["usage"]},
    )
    yield "message_stop", {}


def _add(request: ChatRequest, role: str, content: str | list[Json]) -> None:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if role == "assistant":
        uses = (each for each in blocks if each["type"] == "tool_use")
        calls = tuple(Call.of(each["id"], each["name"], json.dumps(each["input"], ensure_ascii=False)) for each in uses)
        reasoning = "\n".join([each["thinking"] for each in blocks if each["type"] == "thinking"])
        text = text_of([each for each in blocks if each["type"] not in _NO_TEXT])
        request.messages.append(Said(role, text, reasoning or None, calls))
        return
    for each in blocks:
        if each["type"] == "tool_result":
            request.add_result(each["tool_use_id"], each.get("content"))
    if rest := [each for each in blocks if each["type"] != "tool_result"]:
        request.say(role, rest)

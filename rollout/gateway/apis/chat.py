"""OpenAI's Chat Completions."""

import time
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


class ChatCompletions(Api):
    name = "chat"

    def read(self, body: Json) -> ChatRequest:
        request = ChatRequest(self.name)
        for place, message in items(body, "messages"):
            with reading(place):
                _add(request, message)
        for place, tool in items(body, "tools"):
            with reading(place):
                request.add_tool(tool["function"] if tool["type"] == "function" else tool | {"format": None})
        with reading("the request"):
            if body.get("functions"):
                raise ValueError("give `tools`, not `functions`")
            limits = body.pop("max_completion_tokens", None), body.pop("max_tokens", None)
            request.take_settings(body, limits[1] if limits[0] is None else limits[0], body.pop("stop", None))
        return request

    def write(self, request: ChatRequest, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.tool, "arguments": call.arguments}}
                for call in reply.calls
            ]
        reason = "tool_calls" if reply.calls else "length" if reply.is_cut_off else "stop"
        return {
            "id": f"chatcmpl-{reply.id}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": MODEL_NAME,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": reply.prompt_tokens,
                "completion_tokens": reply.completion_tokens,
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, written: Json) -> Iterator[tuple[str | None, Json | str]]:
        [choice], chunk = written["choices"], written | {"object": "chat.completion.chunk"}
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        yield None, chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}], "usage": None}
        # With the last choice, since a chunk without one breaks clients that did not ask for the usage.
        yield None, chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        yield None, "[DONE]"


def _add(request: ChatRequest, message: Json) -> None:
    role, content = message["role"], message.get("content")
    if role == "tool":
        request.add_result(message.get("tool_call_id"), content)
    elif role == "assistant":
        calls = tuple(
            Call.of(each.get("id"), each["function"]["name"], each["function"]["arguments"])
            for each in message.get("tool_calls") or ()
        )
        reasoning = text_of(message.get("reasoning_content") or message.get("reasoning"))
        request.messages.append(Said(role, text_of(content), reasoning or None, calls))
    else:
        request.say(role, content)

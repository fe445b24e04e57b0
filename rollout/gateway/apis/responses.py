"""OpenAI's Responses."""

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


class Responses(Api):
    name = "responses"

    def __init__(self) -> None:
        self._stored: dict[str, list[Said]] = {}

    def read(self, body: Json) -> ChatRequest:
        request = ChatRequest(self.name)
        with reading("the request"):
            if body.get("conversation") or body.get("prompt") or body.get("background"):
                raise ValueError("stored conversations, stored prompts and background responses are not offered")
            if instructions := body.pop("instructions", None):
                request.say("system", instructions)
            if previous := body.pop("previous_response_id", None):
                if previous not in self._stored:
                    raise ValueError("previous_response_id names no response of this episode")
                request.messages += self._stored[previous]
        if isinstance(body.get("input"), str):
            request.say("user", body.pop("input"))
        for place, item in items(body, "input"):
            with reading(place):
                _add(request, item)
        for place, tool in items(body, "tools"):
            with reading(place):
                request.add_tool(tool if tool["type"] == "function" else tool | {"format": None})
        request.instructions = bool(instructions)
        with reading("the request"):
            if isinstance(choice := body.get("tool_choice"), dict) and "name" in choice:
                body["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
            if (form := (body.get("text") or {}).pop("format", None)) and (kind := form.pop("type")) != "text":
                body["response_format"] = {"type": kind} | ({kind: form} if form else {})
            request.take_settings(body, body.pop("max_output_tokens", None))
        return request

    def write(self, request: ChatRequest, reply: Reply) -> Json:
        # Instructions do not carry over to the next response.
        history = request.messages[request.instructions :]
        self._stored[f"resp_{reply.id}"] = [*history, Said("assistant", reply.text, reply.reasoning, reply.calls)]
        output: list[Json] = []
        if reply.reasoning:
            content = [{"type": "reasoning_text", "text": reply.reasoning}]
            output.append({"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content})
        if reply.text or not reply.calls:
            parts: list[Json] = [{"type": "output_text", "text": reply.text, "annotations": []}]
            output.append({"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": parts})
        output += [
            {
                "type": "function_call",
                "id": f"fc_{call.id}",
                "call_id": call.id,
                "name": call.tool,
                "arguments": call.arguments,
            }
            for call in reply.calls
        ]
        is_incomplete = reply.is_cut_off and not reply.calls
        return {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL_NAME,
            "status": "incomplete" if is_incomplete else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_incomplete else None,
            "output": [each | {"status": "completed"} for each in output],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, written: Json) -> Iterator[tuple[str | None, Json | str]]:
        for number, (kind, event) in enumerate(_events(written)):
            yield f"response.{kind}", {"type": f"response.{kind}", "sequence_number": number, **event}


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        at: Json = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
            yield "function_call_arguments.done", at | {"arguments": item["arguments"], "name": item["name"]}
        for part in item.get("content", ()):
            at |= {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", at | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _add(request: ChatRequest, item: Json) -> None:
    match item.get("type") or "message":
        case "function_call_output":
            request.add_result(item["call_id"], item["output"])
        case "function_call":
            _add_to_turn(request, calls=(Call.of(item["call_id"], item["name"], item["arguments"]),))
        case "reasoning":
            _add_to_turn(
                request, reasoning="\n".join([each["text"] for each in item.get("content") or item["summary"]])
            )
        case "message" if item["role"] == "assistant":
            _add_to_turn(request, text_of(item["content"]))
        case "message":
            request.say(item["role"], item["content"])
        case other:
            raise ValueError(f"the gateway takes no item of the type {other!r}")


def _add_to_turn(request: ChatRequest, text: str = "", reasoning: str = "", calls: tuple[Call, ...] = ()) -> None:
    """One reply is several items."""
    messages = request.messages
    joins = messages and messages[-1].role == "assistant" and not (messages[-1].text and (text or reasoning))
    turn = messages.pop() if joins else Said("assistant", "")
    messages.append(Said("assistant", turn.text or text, turn.reasoning or reasoning or None, turn.calls + calls))

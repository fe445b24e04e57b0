"""The Hermes form of tool calls, which Qwen and many others use: JSON between <tool_call> tags."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from tracelake.stream.episode_events import ActionProposed, Message, RequestMessage, ToolCall, ToolSpec

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def parse_turn(completion: str, prompt: str = "") -> ActionProposed:
    """Split a completion into reasoning, text and calls. A call that cannot be read is kept, with the cause."""
    reasoning, answer = "", completion
    # Some templates open the reasoning in the prompt.
    if completion.lstrip().startswith("<think>") or prompt.rstrip().endswith("<think>"):
        reasoning, _, answer = completion.partition("</think>")
    texts, calls = [], []
    position = 0
    while (start := answer.find(OPEN, position)) >= 0:
        texts.append(answer[position:start])
        call, position = _read_call(answer, start + len(OPEN))
        calls.append(call)
    return ActionProposed(
        text="".join([*texts, answer[position:]]).strip(),
        reasoning=reasoning.strip().removeprefix("<think>").strip() or None,
        calls=tuple(calls),
    )


def _read_call(text: str, start: int) -> tuple[ToolCall, int]:
    end = text.find(CLOSE, start)
    if end < 0:
        return ToolCall(tool="", arguments=text[start:], malformed=f"{CLOSE} is missing"), len(text)
    try:
        # An argument may hold the closing tag itself, so JSON decides where a sound call ends.
        body = text.index("{", start, end)
        after = json.JSONDecoder().raw_decode(text, body)[1]
        end = max(end, text.find(CLOSE, after))
    except (ValueError, RecursionError):
        pass
    written = text[start:end].strip()
    try:
        content = from_json(written, allow_inf_nan=False)
    except ValueError as error:
        return ToolCall(tool="", arguments=written, malformed=f"not JSON: {error}"), end + len(CLOSE)
    if not isinstance(content, dict) or not isinstance(content.get("name"), str):
        return ToolCall(tool="", arguments=written, malformed='"name" is missing'), end + len(CLOSE)
    return named_call(content["name"], content.get("arguments", {})), end + len(CLOSE)


def named_call(name: str, arguments: object) -> ToolCall:
    """Arguments come as an object, or from some models as the JSON text of one."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(tool=name, arguments=text)


def write_turn(action: ActionProposed) -> str:
    parts = [f"<think>\n{action.reasoning}\n</think>\n"] if action.reasoning else []
    parts += [action.text] if action.text else []
    parts += [
        f'{OPEN}\n{{"name": {json.dumps(call.tool)}, "arguments": {call.arguments}}}\n{CLOSE}' for call in action.calls
    ]
    return "\n".join(parts)


def schemas(tools: Sequence[ToolSpec]) -> list[Any]:
    """As chat templates and OpenAI's API take them."""
    return [tool.as_function() for tool in tools]


def as_message(action: ActionProposed) -> dict[str, Any]:
    """A turn as it enters a history. Templates and servers refuse a call whose arguments are no JSON object."""
    message: dict[str, Any] = {"role": "assistant", "content": action.text}
    if action.reasoning:
        message["reasoning_content"] = action.reasoning
    if action.calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": call.tool or "unreadable", "arguments": arguments_of(call) or {}}}
            for call in action.calls
        ]
    return message


def chat_message(message: Message) -> dict[str, Any]:
    if isinstance(message, RequestMessage) and message.role == "assistant":
        return as_message(ActionProposed(text=message.content, reasoning=message.reasoning, calls=message.calls))
    return {"role": message.role, "content": message.content}


def compacted(
    messages: list[dict[str, Any]], opening: Sequence[Message], turns: int, note: str
) -> list[dict[str, Any]]:
    """The opening and the last turns. The note joins a message, as some templates refuse two from a user in a row."""
    *before, last = map(chat_message, opening)
    start = [place for place, each in enumerate(messages) if each["role"] == "assistant"][-turns]
    return [*before, last | {"content": f"{last['content']}\n\n{note}"}, *messages[start:]]


def arguments_of(call: ToolCall) -> dict[str, Any] | None:
    try:
        arguments = from_json(call.arguments, allow_inf_nan=False)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def same_calls(some: Sequence[ToolCall], others: Sequence[ToolCall]) -> bool:
    """However their JSON is spaced and ordered."""
    return [(each.tool, arguments_of(each)) for each in some] == [(each.tool, arguments_of(each)) for each in others]

"""The messages inside a request, a response or a framework's serialized object."""

from typing import Any

from tracelake.ingest.formats.shapes import Object, decoded, dig, first_of

_LANGCHAIN_TYPES = "human", "ai", "system", "tool", "function", "chat", "AIMessageChunk"
ENDINGS = "finish_reason", "finishReason", "stop_reason", "stopReason"
_OF_A_REPLY = "usage", "usageMetadata", "usage_metadata", "model", "modelVersion", "model_version", *ENDINGS
_SYSTEM = "system", "system_prompt", "instructions", "system_instruction", "systemInstruction"
_PYDANTIC_ROLES = {"system-prompt": "system", "user-prompt": "user"}


def unwrapped(message: Object) -> Object:
    """LangChain wraps a message in two ways, and gives its role as a type."""
    if "lc" in message and isinstance(fields := message.get("kwargs"), dict):
        path = message.get("id")
        named = str(path[-1]).partition("Message")[0].lower() if isinstance(path, list) and path else None
        message = {"type": named} | fields
    elif isinstance(fields := message.get("data"), dict) and message.get("type") in _LANGCHAIN_TYPES:
        message = {"type": message["type"]} | fields
    return {"role": message["type"]} | message if message.get("type") in _LANGCHAIN_TYPES else message


def is_message(value: object) -> bool:
    if not isinstance(value, dict) or "messages" in value:
        return False
    is_pydantic = value.get("kind") in ("request", "response") and "parts" in value
    return is_pydantic or value.keys() >= {"from", "value"} or "role" in unwrapped(value)


def messages_in(value: Any) -> list[Object]:
    """Empty if it has no shape that is known."""
    if isinstance(value := decoded(value), list):
        items = [each for item in value for each in (item if isinstance(item, list) else [decoded(item)])]
        are_messages = all(isinstance(each, dict) for each in items) and any(map(_is_item, items))
        return items if are_messages else []
    if not isinstance(value, dict):
        return []
    if is_message(value):
        return [value]
    if reply := _reply(value):
        return [*reply[:-1], _facts(value) | reply[-1]]
    asked = first_of(value, "messages", "contents", "input", "prompt")
    listed = [{"role": "user", "content": asked}] if isinstance(asked, str) else messages_in(asked)
    return [*system_of(value), *listed] if listed else []


def system_of(request: Object) -> list[Object]:
    """Anthropic, Bedrock, Gemini and the Responses API keep the system prompt beside the messages."""
    system = first_of(request, *_SYSTEM) or dig(request, "config", "system_instruction")
    return [{"role": "system", "content": dig(system, "parts") or system}] if system else []


def by_role(message: Object, is_first: bool) -> list[Object]:
    """One of Pydantic AI's requests holds the parts of several roles, and repeats the instructions."""
    if message.get("kind") == "response":
        return [{"role": "assistant"} | message]
    if message.get("kind") != "request" or not isinstance(parts := message.get("parts"), list):
        return [message]
    messages = system_of(message) if is_first else []
    for part in parts:
        role = _PYDANTIC_ROLES.get(str(dig(part, "part_kind")))
        messages.append({"role": role or "user", "content": part.get("content") if role else [part]})
    return messages


def _is_item(value: Object) -> bool:
    return is_message(value) or "call_id" in value


def _reply(response: Object) -> list[Object]:
    """Its first choice."""
    choice = first_of(response, "choices", "generations", "candidates")
    while isinstance(choice, list) and choice:
        choice = choice[0]
    if isinstance(choice, dict):
        said = first_of(choice, "message", "content")
        message = unwrapped(said) if isinstance(said, dict) else {"content": said or choice.get("text")}
        return [{"role": "assistant", **_facts(choice), **message}]
    said = dig(response, "output", "message") or first_of(response, "output", "message", "content")
    return messages_in(said) if isinstance(said, dict | list) else []


def _facts(holder: Object) -> Object:
    return {name: holder[name] for name in _OF_A_REPLY if holder.get(name) is not None}

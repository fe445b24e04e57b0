"""Reading a reply with a response template."""

from collections.abc import Sequence
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from tracelake.policy.chat.dialects import Dialect
from tracelake.policy.chat.tool_calls import named_call
from tracelake.stream.episode_events import ActionProposed, ToolCall, ToolSpec


class ResponseReader:
    def __init__(self, response_template: dict[str, Any], dialect: Dialect) -> None:
        self._template, self._dialect = load_response_template(response_template), dialect

    def read(self, reply: str, stop: str, prompt: str, tools: Sequence[ToolSpec]) -> ActionProposed:
        """`stop` is the token that ended it, if any did. A call that cannot be read is kept, with the cause."""
        try:
            parsed = parse_response(reply + stop, self._template, prefix=prompt, tools=[*map(_with_types, tools)])
            functions = [call["function"] for call in parsed.get("tool_calls") or ()]
            calls = [named_call(each["name"], each.get("arguments", {})) for each in functions]
        except (ValueError, KeyError, TypeError, RecursionError):
            return ActionProposed(calls=(_unreadable(reply),))
        text = (parsed.get("content") or "").removesuffix(stop).strip()
        opener, is_full = self._dialect.opener, self._dialect.one_call and calls
        if opener and not is_full and (start := text.find(opener)) >= 0:
            text, calls = text[:start].strip(), [*calls, _unreadable(text[start:])]
        reasoning = (parsed.get("reasoning_content") or parsed.get("thinking") or "").strip()
        return ActionProposed(text=text, reasoning=reasoning or None, calls=tuple(calls))


def _unreadable(text: str) -> ToolCall:
    return ToolCall(tool="", arguments=text, malformed="the call is unfinished, or not in the form that was given")


def _with_types(tool: ToolSpec) -> dict[str, Any]:
    """The parser types arguments by their schemas, and follows no `$ref` to find them."""
    function = tool.as_function()
    parameters = function["function"]["parameters"]

    def resolved(schema: Any) -> Any:
        match schema:
            case {"$ref": str(name)}:
                return parameters.get("$defs", {}).get(name.rpartition("/")[2], schema)
            case {"anyOf": list(options)}:
                return {"anyOf": [*map(resolved, options)]}
        return schema

    parameters["properties"] = {name: resolved(each) for name, each in parameters.get("properties", {}).items()}
    return function

"""The parts of a message's content. Dialects name the same few things differently, so each is a row in a table."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tracelake.ingest.formats.shapes import Object, decoded, dig, first_of, is_set, label
from tracelake.ingest.messages import spelled


class Call(NamedTuple):
    tool: str
    arguments: Any = None
    """JSON values, or their text."""
    id: str | None = None
    malformed: str | None = None
    unread: str | None = None
    """A field that may hold the arguments, where none that is known does."""
    is_over: bool = False
    """The provider ran it, so what follows is the next turn even where the result was not recorded."""


class Result(NamedTuple):
    text: str
    id: str | None = None
    is_error: bool = False
    tool: str | None = None


class Reasoning(NamedTuple):
    text: str


class Unread(NamedTuple):
    """It may hold a call or text, and was not understood."""

    name: str


Part = str | Reasoning | Call | Result | Unread
_Reader = Callable[[Object], list[Part]]
_NAMES = "name", "toolName", "tool_name", "tool.name"
_ARGUMENTS: tuple[str, ...] = (
    "arguments",
    "input",
    "args",
    "parameters",
    "tool.args",
    "action",
    "operation",
    "queries",
    "code",
)
_ARGUMENTS += "params", "tool_input", "partial_json"
_ABOUT_A_CALL = re.compile(
    r"(id|name|type|kind|label|status|state|signature|metadata|options|details|description|error|function|custom)$",
    re.IGNORECASE,
)
_IDS = "call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "id"
_OUTPUTS = "content", "output", "response", "result", "results", "outputs", "tools", "error", "errorText"
_MEDIA_FIELDS = re.compile(
    r"source|data|ur[il]|image|audio|video|file_?(id|url|data)|modality|mime|media", re.IGNORECASE
)
_NAMED_CALLS = "tool_call", "function_call", "custom_tool_call", "mcp_call"
_FAILED = "error", "failed", "denied", "interrupted", "retried", "output-error", "output-denied"
_BESIDE_TEXT = {"text", "thought", "thoughtSignature", "thought_signature", "cache_control", "providerOptions"}


def read_parts(content: object) -> list[Part]:
    if isinstance(content, str):
        return [content] if content else []
    if isinstance(content, list):
        if any(map(_is_interface_call, content)):
            return _in_steps(content)
        return [part for each in content for part in read_part(each)]
    return read_part(content) if isinstance(content, dict) and _reader(content) else _said(content)


def _is_interface_call(part: object) -> bool:
    return isinstance(part, dict) and ("toolInvocation" in part or ("toolCallId" in part and "state" in part))


def _in_steps(content: list[Any]) -> list[Part]:
    """Vercel's interface keeps each result with its call, though the model saw none before its step was over."""
    parts: list[Part] = []
    results: list[Part] = []
    is_marked, step = any(dig(each, "type") == "step-start" for each in content), None
    for each in content:
        if _is_interface_call(each):
            before, step = step, dig(each.get("toolInvocation", each), "step")
            is_next = step != before
        else:
            is_next = not is_marked or dig(each, "type") == "step-start"
        if is_next:
            parts += results
            results = []
        for part in read_part(each):
            (results if isinstance(part, Result) and not dig(each, "providerExecuted") else parts).append(part)
    return parts + results


def read_part(part: object) -> list[Part]:
    if not isinstance(part, dict):
        return read_parts(part)
    if reader := _reader(part):
        return reader(part)
    kind = kind_of(part)
    text = part["text"] if isinstance(part.get("text"), str) else f"[{kind}]" if kind else spelled(part)
    return [
        text,
        Unread(f"a part of type {kind}" if kind else f"a part with {', '.join(sorted(part)[:4]) or 'nothing'}"),
    ]


def kind_of(part: Object) -> str:
    return spelled(part.get("type") or part.get("part_kind"))[:80]


def text_of(content: object) -> str:
    """Of a result. Parts give their text, and a tool's own data stays whole, as JSON."""
    if isinstance(content, list) and content and all(isinstance(each, dict) and _is_shown(each) for each in content):
        return "\n".join(each for each in read_parts(content) if isinstance(each, str))
    return spelled(content)


def call_of(call: Object) -> Call:
    function = first_of(call, "function", "custom")
    named = function if isinstance(function, dict) else call
    name = function if isinstance(function, str) else first_of(named, *_NAMES)
    fault = call.get("parse_error") or (call.get("type") == "invalid_tool_call" and (call.get("error") or "invalid"))
    # A streamed call begins with empty arguments.
    arguments = first_of(named, *_ARGUMENTS)
    arguments = arguments or named.get("partial_json") or first_of(call, *_ARGUMENTS) or arguments
    others = (key for key, each in (call | named).items() if each and isinstance(each, str | list | dict))
    unknown = (key for key in others if key not in _OUTPUTS and not _ABOUT_A_CALL.search(key[-20:]))
    unread = next((f"a call's field {key[:80]}" for key in unknown), None) if arguments is None else None
    return Call(spelled(name), arguments, label(first_of(call, *_IDS)), label(fault or None), unread)


def is_call(value: Object) -> bool:
    """Whether it looks like one, wherever it stands. A tool's definition has a schema in place of arguments."""
    arguments = first_of(value, *_ARGUMENTS)
    if arguments is None or "description" in value or dig(arguments, "properties") is not None:
        return False
    return isinstance(first_of(value, *_NAMES, "tool", "function", "func", "fn"), str)


def result_of(holder: Object) -> Result:
    output, error = first_of(holder, *_OUTPUTS), first_of(holder, "error", "tool_error", "errorText")
    kind = spelled(dig(output, "type"))
    is_marked = is_set(first_of(holder, "is_error", "isError")) or is_set(dig(output, "isError"))
    failed = error or is_marked or kind.endswith("_error")
    # Vercel's SDK says what kind of value a result is.
    if kind in ("text", "json", "content", "error-text", "error-json") and "value" in output:
        output, failed = output["value"], failed or kind.startswith("error")
    elif kind == "execution-denied":
        output, failed = output.get("reason") or kind, True
    text = "" if output is error else text_of(output)
    if error and error is not True and (cause := spelled(dig(error, "message") or error)) not in text:
        text = f"{text}\n{cause}" if text else cause
    failed = failed or _has_failed(holder)
    return Result(text, label(first_of(holder, *_IDS)), bool(failed), label(first_of(holder, *_NAMES)))


def _has_failed(holder: Object) -> bool:
    if kind_of(holder) == "shell_call_output" and isinstance(commands := holder.get("output"), list):
        outcomes = (dig(each, "outcome") for each in commands)
        return any(is_set(dig(each, "exit_code")) or dig(each, "type") == "timeout" for each in outcomes)
    is_marked = first_of(holder, "status", "outcome", "state") in _FAILED or holder.get("part_kind") == "retry-prompt"
    # Gemini's mark is a key of the response.
    return is_marked or bool(dig(holder, "response", "error"))


def _said(value: object) -> list[Part]:
    return [text] if (text := spelled(value)) else []


def _text(part: Object) -> list[Part]:
    text = first_of(part, "text", "refusal", "content", "value")
    # The Assistants API has the text one level down.
    text = dig(text, "value") or text
    return [Reasoning(spelled(text))] if part.get("thought") else _said(text)


def _reasoning(part: Object) -> list[Part]:
    names = ("summary",) if part.get("redacted") else ("reasoning", "thinking", "content", "text", "summary")
    said = next((part[name] for name in names if part.get(name)), "")
    pieces = said if isinstance(said, list) else [said]
    return [Reasoning(spelled(each.get("text") if isinstance(each, dict) else each)) for each in pieces]


def _call(part: Object) -> list[Part]:
    """One that the provider ran may hold its result, and be named only by its type."""
    call = call_of(part)
    if not call.tool and kind_of(part) not in _NAMED_CALLS and kind_of(part).endswith("_call"):
        call = call._replace(tool=kind_of(part).removesuffix("_call"), is_over="call_id" not in part)
    has_run = first_of(part, "output", "outputs", "result", "results", "error", "errorText") is not None
    # One with a `call_id` gets its result in an item of its own.
    has_run = has_run or ("call_id" not in part and _has_failed(part))
    return [call, result_of(part)] if has_run and not call.malformed else [call]


def _interface_call(part: Object) -> list[Part]:
    """Vercel's messages for a user interface name the tool in the type."""
    return _call({"name": part.get("toolName") or kind_of(part).removeprefix("tool-")} | part)


def _result(part: Object) -> list[Part]:
    return [result_of(part)]


def _media(part: Object) -> list[Part]:
    if dig(part, "source", "type") in ("text", "content"):
        return _said(text_of(first_of(part["source"], "data", "content")))
    return [f"[{kind_of(part)}]"]


def _nothing(_: Object) -> list[Part]:
    return []


def _under(key: str, reader: _Reader) -> _Reader:
    def read(part: Object) -> list[Part]:
        inner = decoded(part[key]) if key in part else part
        return reader(inner) if isinstance(inner, dict) else [Unread(f"a part with {key}")]

    return read


def _table(rows: dict[_Reader, str]) -> dict[str, _Reader]:
    return {name: reader for reader, names in rows.items() for name in names.split()}


_BY_TYPE = _table({
    _text: "text input_text output_text refusal text-plain user-prompt system-prompt",
    _reasoning: "reasoning thinking reasoning_text summary_text",
    _under("reasoning_content", _reasoning): "reasoning_content",
    _call: "tool_use server_tool_use mcp_tool_use tool_call tool-call builtin-tool-call dynamic-tool function",
    _under("toolInvocation", _call): "tool-invocation",
    _result: """tool_result tool-result tool-error tool_call_response server_tool_call_response tool-return
                builtin-tool-return retry-prompt tool_search_output""",
    _media: """image image_url input_image image_file audio input_audio output_audio video video_url file input_file
               document blob uri binary media image-url computer_screenshot container_upload""",
    _nothing: """redacted_thinking redacted-reasoning step-start source source-url source-document mcp_list_tools
                 ghost_snapshot""",
})  # fmt: skip
_BY_ENDING = {"_call": _call, "_call_output": _result, "_tool_result": _result}
"""The tools that a provider runs itself each have their own type."""
_BY_KEY: dict[str, _Reader] = {
    **{key: _under(key, _call) for key in ("toolUse", "functionCall", "function_call")},
    **{key: _under(key, _result) for key in ("toolResult", "functionResponse", "function_response")},
    **dict.fromkeys(("image", "video", "document"), lambda part: [f"[{next(iter(part))}]"]),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), lambda _: ["[file]"]),
    "reasoningContent": lambda part: [Reasoning(spelled(dig(part, "reasoningContent", "reasoningText", "text")))],
    "guardContent": lambda part: _said(dig(part, "guardContent", "text", "text")),
    "json": lambda part: _said(part["json"]),
    "cachePoint": _nothing,
}
"""Bedrock's and Gemini's parts have no type."""


def _reader(part: Object) -> _Reader | None:
    if kind := kind_of(part):
        by_ending = (reader for ending, reader in _BY_ENDING.items() if kind.endswith(ending))
        is_interface_call = kind.startswith("tool-") and _is_interface_call(part)
        return _BY_TYPE.get(kind) or next(by_ending, _interface_call if is_interface_call else None)
    keys = {key for key, value in part.items() if value is not None}
    if len(others := keys - _BESIDE_TEXT) == 1 and "text" not in keys:
        return _BY_KEY.get(others.pop())
    return _text if keys and not others else None


def _is_shown(part: Object) -> bool:
    """A tool's own data may have a type too, such as `file`."""
    if (reader := _reader(part)) is _media:
        return any(key == "file" or _MEDIA_FIELDS.match(key) for key in part)
    return reader is not None and all(isinstance(each, str) for each in reader(part))

"""What a tool's span says about its call, without the envelope that a framework put around the values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tracelake.ingest.dialects.envelopes import messages_in, unwrapped
from tracelake.ingest.dialects.parts import Call, Part, Result, read_parts, result_of, text_of
from tracelake.ingest.formats.shapes import decoded, dig, first_of, label
from tracelake.ingest.messages import spelled
from tracelake.ingest.otel.attributes import TOOL_NAMES, failure_of, structure, with_content
from tracelake.stream.episode_events import SpanReceived

_IDS = (
    "gen_ai.tool.call.id",
    "tool.id",
    "tool_call.id",
    "ai.toolCall.id",
    "traceloop.association.properties.lc_tool_call_id",
)
_ARGUMENTS = """gen_ai.tool.call.arguments gen_ai.tool.args tool_arguments gcp.vertex.agent.tool_call_args
                ai.toolCall.args ai.toolCall.input traceloop.entity.input input.value gen_ai.prompt
                langfuse.observation.input mlflow.spanInputs""".split()  # noqa: SIM905
_RESULTS = """gen_ai.tool.call.result tool_response gcp.vertex.agent.tool_response ai.toolCall.result ai.toolCall.output
              traceloop.entity.output output.value gen_ai.output gen_ai.completion langfuse.observation.output
              mlflow.spanOutputs""".split()  # noqa: SIM905
_AS_JSON = "ai.toolCall.result", "ai.toolCall.output", "traceloop.entity.output", "mlflow.spanOutputs"
"""These quote a result that is text."""
_ENVELOPES = {"gen_ai.completion": {"output"}, "traceloop.entity.output": {"output", "kwargs"}}
"""LangSmith and OpenLLMetry put what a LangChain tool returned in an object with these keys."""
_MAY_BE_ARGUMENTS = re.compile(r"(args|arguments|inputs?|params)$")
_MAY_BE_A_RESULT = re.compile(r"(?<!llm_)(outputs?|result|response)$")


@dataclass
class ToolRun:
    span: SpanReceived
    call: Call
    result: Result | None
    failure: str | None
    unread: list[str]

    def absorb(self, inner: "ToolRun") -> None:
        """Another library's span of the same call fills in what this one lacks."""
        arguments = inner.call.arguments if self.call.arguments is None else self.call.arguments
        self.call = Call(self.call.tool, arguments, self.call.id or inner.call.id)
        self.result, self.failure = self.result or inner.result, inner.failure if self.failure is None else self.failure

    def definition(self) -> dict[str, Any] | None:
        named = self.span.attributes
        schema = first_of(named, "gen_ai.tool.json_schema", "tool.parameters")
        description = first_of(named, "gen_ai.tool.description", "tool.description")
        return {"name": self.call.tool, "description": description, "parameters": schema} if schema else None


def tool_run(span: SpanReceived) -> ToolRun:
    named, failure = with_content(span), failure_of(span)
    if failure is None and named.get("gen_ai.tool.status") == "error":
        failure = ""
    arguments, result = _given(span, named), _returned(span, named)
    # LangSmith gives a tool that raised an empty result.
    if failure is not None and result and result.text == "{}":
        result = None
    call_id = first_of(named, *_IDS) or dig(structure(named.get("metadata")), "lc_tool_call_id")
    tool = spelled(first_of(named, *TOOL_NAMES)) or span.name.removeprefix("execute_tool ")
    unread = [
        f"a tool span's attribute {name[:80]}"
        for pattern, found in ((_MAY_BE_ARGUMENTS, arguments), (_MAY_BE_A_RESULT, result))
        if found is None
        for name, value in named.items()
        if value and name not in _RESULTS and pattern.search(name[-80:])
    ]
    return ToolRun(span, Call(tool, arguments, label(call_id or (result and result.id))), result, failure, unread)


def _given(span: SpanReceived, named: Mapping[str, Any]) -> Any:
    if (value := first_of(named, *_ARGUMENTS)) is not None:
        return _without_envelope(value) if "traceloop.span.kind" in named else value
    calls = _parts(named.get("gen_ai.input.messages"))
    told = next((each.arguments for each in calls if isinstance(each, Call)), None)
    return _of_event(span, "gen_ai.tool.message", "content") or told


def _returned(span: SpanReceived, named: Mapping[str, Any]) -> Result | None:
    if blocks := _of_event(span, "gen_ai.choice", "message"):
        return Result(text_of(structure(blocks)))
    for part in _parts(named.get("gen_ai.output.messages")):
        if isinstance(part, Result):
            return part
    return next((_result(named[name], name) for name in _RESULTS if named.get(name) is not None), None)


def _of_event(span: SpanReceived, name: str, field: str) -> Any:
    """Strands has the arguments and the result there."""
    return next((each.attributes.get(field) for each in span.events if each.name == name), None)


def _without_envelope(value: Any) -> Any:
    """OpenLLMetry records a function's `args` and `kwargs`, or all that LangChain's callback was given."""
    if isinstance(found := structure(value), dict):
        if "input_str" in found:
            return found.get("inputs") or found["input_str"]
        if found.keys() == {"args", "kwargs"} and not found["args"]:
            return found["kwargs"]
    return value


def _result(value: Any, name: str) -> Result:
    found = decoded(value) if name in _AS_JSON else structure(value)
    if not isinstance(found, dict):
        return Result(found if isinstance(found, str) else spelled(value))
    for message in (found, found.get("output")):
        if isinstance(message, dict) and (fields := unwrapped(message)).get("role") == "tool" and "content" in fields:
            return result_of(fields)
    if found.keys() == _ENVELOPES.get(name):
        return Result(spelled(found["output"]))
    return Result(spelled(value), is_error=found.get("isError") is True)


def _parts(messages: Any) -> list[Part]:
    return [part for each in messages_in(messages) for part in read_parts(each.get("parts"))] if messages else []

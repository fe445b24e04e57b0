"""What a tool's span says about its call, without the envelope that a framework put around the values."""

import re
from dataclasses import dataclass
from typing import Any

from tracelake.ingest.dialects.envelopes import messages_in, unwrapped
from tracelake.ingest.dialects.parts import Call, Result, read_parts, result_of, text_of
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
        schema, description = (
            first_of(named, f"gen_ai.tool.{name}", f"tool.{other}")
            for name, other in (("json_schema", "parameters"), ("description",) * 2)
        )
        return {"name": self.call.tool, "description": description, "parameters": schema} if schema else None


def tool_run(span: SpanReceived) -> ToolRun:
    named, failure = with_content(span), failure_of(span)
    if failure is None and named.get("gen_ai.tool.status") == "error":
        failure = ""
    told = {each.name: each.attributes for each in span.events}
    arguments = _arguments(first_of(named, *_ARGUMENTS), span)
    if arguments is None:
        arguments = dig(told, "gen_ai.tool.message", "content")
    if arguments is None:
        arguments = getattr(_in_messages(named.get("gen_ai.input.messages"), Call), "arguments", None)
    name = next((name for name in _RESULTS if named.get(name) is not None), "")
    if blocks := dig(told, "gen_ai.choice", "message"):
        result: Result | None = Result(text_of(structure(blocks)))
    else:
        result = _in_messages(named.get("gen_ai.output.messages"), Result) or (
            _result(named[name], name) if name else None
        )
    if failure is not None and result and result.text == "{}":
        result = None
    call_id = (
        first_of(named, *_IDS) or dig(structure(named.get("metadata")), "lc_tool_call_id") or (result and result.id)
    )
    tool = spelled(first_of(named, *TOOL_NAMES)) or span.name.removeprefix("execute_tool ")
    missing = [
        pattern for pattern, value in ((_MAY_BE_ARGUMENTS, arguments), (_MAY_BE_A_RESULT, result)) if value is None
    ]
    others = (key for pattern in missing for key, value in named.items() if value and pattern.search(key[-80:]))
    unread = [f"a tool span's attribute {key[:80]}" for key in others if key not in _RESULTS]
    return ToolRun(span, Call(tool, arguments, label(call_id)), result, failure, unread)


def _arguments(value: Any, span: SpanReceived) -> Any:
    found = structure(value)
    if isinstance(found, dict) and "traceloop.span.kind" in span.attributes:
        if "input_str" in found:
            return found.get("inputs") or found["input_str"]
        if found.keys() == {"args", "kwargs"} and not found["args"]:
            return found["kwargs"]
    return value if spelled(value).startswith(("{", "[")) else found


def _result(value: Any, name: str) -> Result:
    found = decoded(value) if name in _AS_JSON else structure(value)
    for message in (found, dig(found, "output")):
        if isinstance(message, dict) and (fields := unwrapped(message)).get("role") == "tool" and "content" in fields:
            return result_of(fields)
    # LangSmith and OpenLLMetry give what any of LangChain's steps returned under `output`.
    if (
        isinstance(found, dict)
        and "output" in found
        and (name, len(found)) in (("gen_ai.completion", 1), ("traceloop.entity.output", 2))
        and found.keys() <= {"output", "kwargs"}
    ):
        return Result(spelled(found["output"]))
    is_as_sent = not isinstance(found, str) and spelled(value).startswith(("{", "["))
    return Result(spelled(value if is_as_sent else found), is_error=dig(found, "isError") is True)


def _in_messages(value: Any, kind: type[Call] | type[Result]) -> Any:
    parts = (part for each in messages_in(value) for part in read_parts(each.get("parts")))
    return next((each for each in parts if isinstance(each, kind)), None)

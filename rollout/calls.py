"""Making what an agent wrote fit to record, and running it."""

import inspect
import json
import re
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from tracelake.core.errors import BadInput, explain
from tracelake.core.files import validated
from tracelake.core.masking import Placeholders, restored
from tracelake.policy.backends.endpoint import ReplyMessage
from tracelake.policy.chat.tool_calls import arguments_of, parse_turn
from tracelake.rollout.time_limit import OutOfTime, awaited_within, within
from tracelake.sandbox.environment import Environment, Session, Task
from tracelake.sandbox.tools import REPORT, Syntax, Tool, ToolError
from tracelake.stream.episode_events import ActionProposed, ToolCall

_ESCAPED = re.compile(r"\\\[(masked:\d+)\\\]")


def offered_tools(environment: Environment, task: Task) -> dict[str, Tool]:
    tools = [*environment.tools_for(task), REPORT]
    if not all(isinstance(each, Tool) for each in tools):
        raise BadInput(f"{environment.name}: tools_for must choose among what super().tools_for(task) returns")
    return {tool.name: tool for tool in tools}


def read_message(said: BaseModel | Mapping[str, Any]) -> ReplyMessage:
    """An assistant's message in OpenAI's form, as a user's own loop gives it."""
    values = said.model_dump() if isinstance(said, BaseModel) else said
    if not isinstance(values, Mapping) or not values.keys() & {"content", "tool_calls"}:
        raise BadInput("a turn is a message with `content` or `tool_calls`, such as reply.choices[0].message")
    return validated(ReplyMessage, values, "the message")


def action_of(message: ReplyMessage) -> ActionProposed:
    """A server with no parser leaves the calls in the text."""
    text, reasoning = message.text, message.thoughts
    if not message.tool_calls:
        action = parse_turn(text)
        return action.model_copy(update={"reasoning": reasoning or action.reasoning})
    calls = tuple(ToolCall(tool=each.function.name, arguments=each.function.arguments) for each in message.tool_calls)
    return ActionProposed(text=text, reasoning=reasoning, calls=calls)


def run_tool(session: Session, tool: Tool, arguments: BaseModel, seconds: float) -> tuple[str | bytes, bool]:
    """Its output, and whether that is an error."""
    work, deadline = partial(getattr(session, tool.name), **dict(arguments)), time.monotonic() + seconds
    try:
        output = work() if session.limit_time(tool, seconds) else within(seconds, work)
        if inspect.iscoroutine(output):
            output = awaited_within(deadline - time.monotonic(), output)
    except OutOfTime:
        return "stopped at the limit on time", True
    except ToolError as error:
        return str(error), True
    if isinstance(output, str | bytes):
        return output, False
    return json.dumps(to_jsonable_python(output, inf_nan_mode="strings"), ensure_ascii=False), False


def read_arguments(call: ToolCall, tools: Mapping[str, Tool], secrets: Mapping[str, str]) -> BaseModel:
    """With each placeholder's secret in its place. Raises ValueError with what the agent should be told."""
    if call.malformed:
        raise ValueError(call.malformed)
    if call.tool not in tools:
        raise ValueError(f"no such tool; the tools are {', '.join(tools)}")
    try:
        model = tools[call.tool].arguments
        return model.model_validate_json(_restored(call, model, secrets))
    except ValidationError as error:
        raise ValueError(explain(error)) from None


def _restored(call: ToolCall, model: type[BaseModel], secrets: Mapping[str, str]) -> str:
    if "[masked:" not in call.arguments:
        return call.arguments
    fields = model.model_fields.items()
    syntaxes = {name: each for name, field in fields for each in field.metadata if isinstance(each, Syntax)}
    if not syntaxes or not (values := arguments_of(call)):
        return restored(call.arguments, secrets, lambda secret: json.dumps(secret)[1:-1])
    hidden = {name: secret for name, secret in secrets.items() if name != secret}
    for name, value in values.items():
        if isinstance(value, str) and (syntax := syntaxes.get(name)):
            # An agent may escape the brackets, as it would for any regular expression.
            value = _ESCAPED.sub(lambda each: bare if (bare := f"[{each[1]}]") in hidden else each[0], value)
            values[name] = restored(value, hidden, syntax.spell)
        elif isinstance(value, str):
            values[name] = restored(value, hidden)
    return json.dumps(values)


def masked_call(call: ToolCall, placeholders: Placeholders) -> ToolCall:
    mask = placeholders.mask_written
    return ToolCall(
        arguments=mask(call.arguments), tool=mask(call.tool), malformed=call.malformed and mask(call.malformed)
    )


def as_recorded(action: ActionProposed, placeholders: Placeholders) -> ActionProposed:
    mask = placeholders.mask_written
    # Calls first, since a secret that they show up may stand bare in the text.
    calls = [masked_call(each, placeholders) for each in action.calls]
    texts = {"text": action.text and mask(action.text), "reasoning": action.reasoning and mask(action.reasoning)}
    return action.model_copy(update={"calls": tuple(calls), **texts})

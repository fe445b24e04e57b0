"""Making what an agent wrote fit to record and to run."""

from collections.abc import Mapping

from pydantic import BaseModel, ValidationError

from tracelake.sandbox.tools import Tool
from tracelake.stream.episode_events import ActionProposed, ToolCall
from tracelake.stream.errors import explain
from tracelake.stream.masking import Placeholders


def read_arguments(call: ToolCall, tools: Mapping[str, Tool]) -> BaseModel:
    """Raises ValueError with what the agent should be told."""
    if call.malformed:
        raise ValueError(call.malformed)
    if call.tool not in tools:
        raise ValueError(f"no such tool; the tools are {', '.join(tools)}")
    try:
        return tools[call.tool].arguments.model_validate_json(call.arguments)
    except ValidationError as error:
        raise ValueError(explain(error)) from None


def as_recorded(action: ActionProposed, placeholders: Placeholders) -> ActionProposed:
    mask = placeholders.mask_written
    # Calls first, since a secret that they show up may stand bare in the text.
    calls = [
        ToolCall(
            arguments=mask(each.arguments), tool=mask(each.tool), malformed=each.malformed and mask(each.malformed)
        )
        for each in action.calls
    ]
    texts = {"text": action.text and mask(action.text), "reasoning": action.reasoning and mask(action.reasoning)}
    return action.model_copy(update={"calls": tuple(calls), **texts})

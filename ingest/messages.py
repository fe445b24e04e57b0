"""Reading the pieces that most agents' traces share: text, numbers, tool definitions and scores.

Nothing here refuses a value, however odd, since the source is kept beside whatever is made of it.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from tracelake.stream.episode_events import ToolSpec

_SCHEMAS = "parameters", "input_schema", "inputSchema", "parameters_json_schema"


def spelled(value: object) -> str:
    """Text as it is, nothing for None, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def finite(value: object) -> float | None:
    if isinstance(value, int | float | str):
        with suppress(ValueError, OverflowError):
            return number if math.isfinite(number := float(value)) else None
    return None


def tool_specs(definitions: object) -> tuple[ToolSpec, ...]:
    specs = []
    for tool in _definitions(definitions):
        schema: Any = next((tool[name] for name in _SCHEMAS if tool.get(name)), {})
        with suppress(ValueError):
            schema = from_json(schema) if isinstance(schema, str) else schema
            # Bedrock has it one level down.
            parameters = schema["json"] if isinstance(schema, dict) and schema.keys() == {"json"} else schema
            description = spelled(tool.get("description"))
            specs.append(ToolSpec(name=spelled(tool["name"]), description=description, parameters=parameters))
    return tuple(specs)


def _definitions(listed: object) -> Iterator[dict[str, Any]]:
    for each in listed if isinstance(listed, list) else ():
        if isinstance(each, str):
            with suppress(ValueError):
                each = from_json(each)
        if isinstance(each, dict):
            yield from _definitions(each.get("function_declarations") or each.get("functionDeclarations"))
            if isinstance(tool := each.get("function") or each.get("toolSpec") or each, dict) and tool.get("name"):
                yield tool


def scored(score: float | None) -> dict[str, Any]:
    """The fields of `episode.ended` for a score that someone else gave. Only one from 0 to 1 says what success is."""
    if score is None or not 0 <= score <= 1:
        return {"reward": score}
    return {"reward": score, "task_score": score, "success": score == 1}

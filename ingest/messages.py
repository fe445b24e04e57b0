"""Reading the pieces that most agents' traces share: content in parts, tool definitions and scores.

Nothing here refuses a value, however odd, since the source is kept beside whatever is made of it.
"""

import json
import math
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from tracelake.stream.episode_events import ToolSpec

_REASONING = "reasoning", "thinking"
_CALLS = "tool_call", "tool_use"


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


def read_content(content: object) -> tuple[str, str]:
    """The text and the reasoning. A part that is neither, such as an image, leaves its kind in brackets."""
    if not isinstance(content, list):
        return spelled(content), ""
    texts, reasons = [], []
    for part in content:
        if not isinstance(part, dict) or not ("type" in part or "text" in part):
            texts.append(spelled(part))
        elif (kind := part.get("type")) in _REASONING:
            names = ("summary",) if part.get("redacted") else (*_REASONING, "content", "text", "summary")
            reasons.append(_first_text(part, *names) or "")
        elif kind not in _CALLS:
            text = _first_text(part, "text", "refusal", "response", "result", *(("content",) * (kind != "blob")))
            texts.append(f"[{spelled(kind)}]" if text is None else text)
    return "\n".join(texts), "\n".join(filter(None, reasons))


def tool_specs(definitions: object) -> tuple[ToolSpec, ...]:
    specs = []
    for each in definitions if isinstance(definitions, list) else ():
        tool = each.get("function", each) if isinstance(each, dict) else None
        if isinstance(tool, dict) and tool.get("name"):
            with suppress(ValidationError):
                parameters = tool.get("parameters") or tool.get("input_schema") or {}
                description = spelled(tool.get("description"))
                specs.append(ToolSpec(name=spelled(tool["name"]), description=description, parameters=parameters))
    return tuple(specs)


def scored(score: float | None) -> dict[str, Any]:
    """The fields of `episode.ended` for a score that someone else gave. Only one from 0 to 1 says what success is."""
    if score is None or not 0 <= score <= 1:
        return {"reward": score}
    return {"reward": score, "task_score": score, "success": score == 1}


def _first_text(part: dict[str, Any], *names: str) -> str | None:
    return next((read_content(part[name])[0] for name in names if part.get(name) is not None), None)

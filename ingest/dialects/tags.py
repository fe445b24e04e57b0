"""Calls and results that are written into the text, in Hermes's tags."""

import ast
import json
from contextlib import suppress

from tracelake.ingest.dialects.parts import Call, Part, Reasoning, Result, call_of
from tracelake.ingest.formats.shapes import decoded, dig, label

CALL, RESPONSE = "<tool_call>", "<tool_response>"
_MAX_LITERAL_CHARS = 100_000


def thought_apart(text: str) -> list[Part]:
    if text.lstrip().startswith("<think>") and "</think>" in text:
        thought, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
        return [Reasoning(thought.strip()), rest.lstrip()]
    return [text]


def tagged_calls(text: str) -> list[Part]:
    """With the words around them."""
    before, *blocks = text.split(CALL)
    parts: list[Part] = [before.strip()]
    for block in blocks:
        inside, _, after = block.partition("</tool_call>")
        parts += [*written_calls(inside), after.strip()]
    return [each for each in parts if each]


def written_calls(value: object) -> list[Call]:
    found = _literal(value)
    return [
        call_of(each)
        if isinstance(each, dict) and (each.get("name") or dig(each, "function", "name"))
        else Call("", each.strip() if isinstance(each, str) else each, malformed="not a JSON object with a name")
        for each in (found if isinstance(found, list) else [found])
    ]


def tagged_results(text: str) -> list[Part]:
    parts: list[Part] = []
    for block in text.split(RESPONSE)[1:]:
        inside, _, after = block.partition("</tool_response>")
        named = decoded(inside)
        parts += [Result(inside.strip(), tool=label(dig(named, "name"))), after.strip()]
    return [each for each in parts if each]


def _literal(value: object) -> object:
    """Hermes's own data has many in Python's spelling."""
    if isinstance(found := decoded(value), str) and len(found) < _MAX_LITERAL_CHARS:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            literal = ast.literal_eval(found.strip())
            return decoded(json.dumps(literal)) if isinstance(literal, dict | list) else found
    return found

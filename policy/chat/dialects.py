"""The ways in which model families spell tool calls, each with the response template that reads it.

A response template is Transformers' own description of a reply, so `transformers serve` reads an export with it too.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tracelake.policy.chat.tool_calls import CLOSE, OPEN

Field = Mapping[str, Any]
_STOP = "(?#stop)"
"""In a pattern, stands for any token that ends a turn."""
_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_MEMBER = rf"\s*{_STRING}\s*:(?&json)"
# A server fails the whole request on a call that it cannot parse, so only sound JSON opens one. The rest stays text.
_JSON = (
    rf"(?P<json>\s*+(?>{_STRING}|{_NUMBER}|true|false|null"
    rf"|\[(?:(?&json)(?:,(?&json))*+)?\s*\]|\{{(?:{_MEMBER}(?:,{_MEMBER})*+)?\s*\}})\s*+)"
)
_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_LISTED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}


@dataclass(frozen=True)
class Dialect:
    name: str
    opener: str
    """Every call holds this text. Outside a call that could be read, it shows one that could not."""
    calls: Field
    reasoning: tuple[str, str] = ("<think>", "</think>")
    """The patterns around it."""
    separators: str = _STOP
    """What is no part of the text."""
    stops: tuple[str, ...] = ()
    """The tokens that end a turn with calls and one without, where a rendered turn does not show them."""
    one_call: bool = False
    """Whether a turn can hold only one."""
    calls_stand_alone: bool = False
    """Whether text beside a call has to count as reasoning."""

    def response_template(self, stops: Iterable[str]) -> dict[str, Any]:
        opening, closing = self.reasoning
        text = {"content": "text", "repeats": True, "join": "\n"}
        fields: dict[str, Field] = {
            "reasoning_content": text | {"open_pattern": rf"\s*{opening}", "close_pattern": f"{closing}|{_STOP}"},
            "tool_calls": {"repeats": not self.calls.get("transform_each"), **self.calls},
            "content": text | {"close_pattern": rf"\s*(?:{self.separators})"},
        }
        any_stop = f"(?:{'|'.join(map(re.escape, sorted(stops))) or '(?!)'})"
        return {
            "defaults": {"role": "assistant"},
            # Of the prompt, only reasoning that it leaves open belongs to the reply.
            "start_anchor_pattern": rf"\A.*?(?=(?:{opening}\s*)?\Z)",
            "fields": {
                name: {key: each.replace(_STOP, any_stop) if "pattern" in key else each for key, each in field.items()}
                for name, field in fields.items()
            },
        }


def _json(opening: str, closing: str, transform: Field = _NAMED, *, starts: str = r"\{", **more: object) -> Field:
    return {
        "open_pattern": rf"\s*{opening}(?=\s*{starts})(?={_JSON}(?:{closing}))",
        "close_pattern": rf"(?<=[}}\]])\s*(?:{closing})",
        "content": "json",
        "transform": transform,
        **more,
    }


def _tags(opening: str, argument: str, closing: str) -> Field:
    """Values are kept as they are. The tool's schema says which are not strings."""
    return {
        # A call that was cut short must not run with the arguments that it has so far.
        "open_pattern": rf"\s*{opening}(?=.*?{closing})",
        "close_pattern": closing,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": _NAMED,
    }


_NAME_FIRST = rf'\{{\s*"name"\s*:\s*{_STRING}\s*,\s*"arguments"'
_HERMES_CALLS = _json(OPEN, CLOSE, {"type": "function", "function": "{content}"}, starts=_NAME_FIRST)
_DSML = "\uff5cDSML\uff5c"
_HARMONY_START = r"(?:<\|start\|>assistant)?"

HERMES = Dialect("hermes", OPEN, _HERMES_CALLS)
TEXT = Dialect("text", OPEN, _HERMES_CALLS)
"""For a template that knows no tools: the prelude describes them, and writes Hermes calls as plain text."""
OWN = Dialect("own", "", {})
"""Read by the response template that came with the tokenizer."""
NATIVE = (
    HERMES,
    Dialect(
        "qwen-xml",
        OPEN,
        _tags(
            rf"<tool_call>\s*<function={_NAME}>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
            r"</function>\s*</tool_call>",
        ),
    ),
    Dialect(
        "glm",
        OPEN,
        _tags(
            rf"<tool_call>\s*{_NAME}(?=\s*(?:<arg_key>|</tool_call>))",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
            rf"</tool_call>(?=\s*(?:<tool_call>|{_STOP}))",
        ),
        stops=("<|observation|>", "<|user|>"),
    ),
    Dialect(
        "gemma",
        "<|tool_call>",
        {
            "open_pattern": rf"\s*<\|tool_call>call:{_NAME}(?=\{{.*?<tool_call\|>)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
        reasoning=(r"<\|channel>thought\n", r"<channel\|>"),
        stops=("<|tool_response>",),
        calls_stand_alone=True,
    ),
    Dialect(
        "harmony",
        "to=functions.",
        _json(
            rf"{_HARMONY_START}(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}(?:[^<]|<\|(?:channel|constrain)\|>)*"
            r"<\|message\|>",
            _STOP,
        ),
        reasoning=(rf"{_HARMONY_START}<\|channel\|>analysis<\|message\|>", r"<\|end\|>|(?=<\|(?:start|channel)\|>)"),
        separators=rf"{_HARMONY_START}<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|>|{_STOP}",
        stops=("<|call|>",),
        one_call=True,
        calls_stand_alone=True,
    ),
    Dialect(
        "llama",
        '{"name":',
        {
            "open_pattern": rf'\A\s*(?:<\|python_tag\|>)?\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"parameters"\s*:'
            rf"(?={_JSON}\}}\s*{_STOP})",
            "close_pattern": rf"\}}\s*{_STOP}",
            "content": "json",
            "transform": _NAMED,
        },
        one_call=True,
    ),
    Dialect(
        "mistral",
        "[TOOL_CALLS]",
        _json(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]", rf"(?=\[TOOL_CALLS\])|{_STOP}"),
        reasoning=(r"\[THINK\]", r"\[/THINK\]"),
    ),
    Dialect(
        "mistral-list",
        "[TOOL_CALLS]",
        _json(r"\[TOOL_CALLS\]", _STOP, _LISTED, starts=rf"\[\s*{_NAME_FIRST}", transform_each=True),
    ),
    Dialect(
        "deepseek",
        f"<{_DSML}",
        _tags(
            rf'<{_DSML} ?invoke name="{_NAME}">',
            rf'<{_DSML} ?parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML} ?parameter>',
            rf"</{_DSML} ?invoke>",
        ),
        separators=rf"</?{_DSML} ?\w*calls>|{_STOP}",
    ),
    Dialect(
        "python",
        "<|tool_call_start|>",
        {
            "open_pattern": r"\s*<\|tool_call_start\|>(?=.*?<\|tool_call_end\|>)",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
            "transform": _LISTED,
            "transform_each": True,
        },
    ),
)

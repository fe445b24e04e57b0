"""Which of a record's own fields may hold conversation that was not read. Ids, labels and settings do not count."""

import re
from collections.abc import Collection, Iterator

from tracelake.ingest.dialects.conversation import Said
from tracelake.ingest.dialects.envelopes import is_message, messages_in, system_of
from tracelake.ingest.formats.shapes import Object

_APART = re.compile(
    r"^(tools|functions|tool_defs|tool_?config|tool_choice|response_format|tags|extra(_info)?|info)$|meta(data)?$"
    r"|rejected|non_preferred|ground_truth|reference|expected|gold|(?<!retri)eval|judge|reward|rubric|config$|schema$"
)
"""Definitions, and what is said about the conversation or was never part of it."""
_SPOKEN = re.compile(
    r"(message|conversation|dialog(ue)?|chat|history|turn|step|trajectory|transcript|system|instruction|prompt|input"
    r"|question|query|context|document|content|reasoning|thinking|thought|^cot|call|action|observation|tool_?result"
    r"|completion|response|output|reply|generation|chosen)s?$"
)
_MAY_ANSWER = re.compile(r"(answer|result|solution|text|assistant)s?$")
"""Beside a conversation that has its last reply, these are labels."""
_ABOUT = re.compile(r"(^role|^from|^object|ids?|type|reason|model|status|effort|version|timestamp)$", re.IGNORECASE)
_SETTING = re.compile(r"auto|none|required|on|off|true|false|minimal|low|medium|high|concise|detailed|[\d.]*")
_SAID = "content", "parts", "value", "tool_calls", "kwargs", "data"


def unread_fields(record: Object, conversation: list[Said], taken: Collection[str]) -> list[str]:
    others = [name for name, value in record.items() if name not in taken and _may_hold(name, value, conversation)]
    others = [name for name in others if system_of({name: record[name]}) != (system_of(record) or None)]
    known = {*_texts([each.parts for each in conversation])} if others else set()
    return [f"a record's field {name[:80]}" for name in others if not _is_among(record[name], known)]


def repeats(some: list[Said], conversation: list[Said]) -> bool:
    return {*_texts([each.parts for each in some])} <= {*_texts([each.parts for each in conversation])}


def _may_hold(name: str, value: object, conversation: list[Said]) -> bool:
    if not value or not isinstance(value, str | list | dict) or _APART.search(name := name[-80:].lower()):
        return False
    # A request may say which function must be called.
    if isinstance(value, dict) and value.keys() == {"name"}:
        return False
    # One word under a longer name, such as `operating_system`, is a label.
    if isinstance(value, str) and value.isascii() and len(value.split()) < 2:
        may_answer = not _ends_in_a_reply(conversation) and (_MAY_ANSWER.search(name) or _SPOKEN.search(name))
        return bool(may_answer or _SPOKEN.fullmatch(name))
    if _SPOKEN.search(name) or _has_messages(value):
        return True
    if _ends_in_a_reply(conversation):
        return False
    # With no reply at all, any prose may be the reply.
    is_prose = all(each.role != "assistant" for each in conversation) and any(" " in each for each in _texts(value))
    return is_prose or _MAY_ANSWER.search(name) is not None


def _ends_in_a_reply(conversation: list[Said]) -> bool:
    return bool(conversation) and conversation[-1].role == "assistant"


def _has_messages(value: object) -> bool:
    if isinstance(value, dict):
        is_call = "arguments" in value and "name" in value
        return is_call or (is_message(value) and any(map(value.get, _SAID))) or _has_messages([*value.values()])
    return isinstance(value, list) and any(map(_has_messages, value))


def _is_among(value: object, known: set[str]) -> bool:
    """Many data sets repeat the prompt or the answer in a column of its own."""
    if isinstance(value, str) and any(value.strip() in each for each in known):
        return True
    return all(each in known or _SETTING.fullmatch(each) for each in _texts(messages_in(value) or value))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict):
        yield from _texts([each for key, each in value.items() if not _ABOUT.search(key[-20:])])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts(each)

"""Which of a record's own fields may hold conversation that was not read. Ids, labels and settings do not count."""

import re
from collections.abc import Collection

from tracelake.ingest.dialects.conversation import Said
from tracelake.ingest.dialects.envelopes import messages_in, system_of
from tracelake.ingest.dialects.unknown import has_messages, is_about, is_apart, says_more, spelled_out, texts
from tracelake.ingest.formats.shapes import Object

_SPOKEN = re.compile(
    r"(message|conversation|dialog(ue)?|chat|history|turn|step|trajectory|transcript|system|instruction|prompt|input"
    r"|question|query|context|document|content|reasoning|thinking|thought|^cot|call|action|observation|tool_?result"
    r"|completion|response|output|reply|generation|chosen|scratch_?pad|command|cmd|stdout|stderr)s?$"
)
"""Under these, even a label's few words may be conversation."""
_MAY_ANSWER = re.compile(r"(answer|result|solution|assistant)s?(_text)?$|^(raw_|full_|formatted_)?texts?$")
"""Beside a conversation that has its last reply, these are labels."""
_REFERENCES = "answer", "solution"
"""Beside a `prompt`, these are what TRL and its like grade a reply against."""
_SAMPLES = re.compile(r"(?<!tool_)(?<!function_)(generation|completion|response|candidate|sample|choice)s$")
"""Beside that reply, a list under these holds others that were sampled in its place."""
_SETTING = re.compile(r"auto|none|required|on|off|true|false|minimal|low|medium|high|concise|detailed|[\d.]*")


def unread_fields(record: Object, conversation: list[Said], taken: Collection[str]) -> list[str]:
    taken = {*taken, *_REFERENCES} if "prompt" in taken else taken
    others = [name for name, value in record.items() if name not in taken and _may_hold(name, value, conversation)]
    others = [name for name in others if system_of({name: record[name]}) != (system_of(record) or None)]
    known = _said_in(conversation) if others else set()
    return [f"a record's field {name[:80]}" for name in others if not _is_among(record[name], known, conversation)]


def repeats(some: list[Said], conversation: list[Said]) -> bool:
    return _said_in(some) <= _said_in(conversation)


def _said_in(conversation: list[Said]) -> set[str]:
    return {*texts([each.parts for each in conversation])}


def _may_hold(name: str, value: object, conversation: list[Said]) -> bool:
    if not value or not isinstance(value, str | list | dict) or is_apart(name):
        return False
    name, has_reply = spelled_out(name), bool(conversation) and conversation[-1].role == "assistant"
    if has_reply and isinstance(value, list) and _SAMPLES.search(name):
        return False
    if is_about(name):
        return not isinstance(value, str) and has_messages(value)
    if has_messages(value):
        return True
    if _MAY_ANSWER.search(name) and not _SPOKEN.search(name):
        return not has_reply
    # One word under a longer name, such as `operating_system`, is a label.
    is_word = isinstance(value, str) and value.isascii() and len(value.split(None, 1)) < 2
    is_spoken = _SPOKEN.fullmatch(name) if is_word and has_reply else _SPOKEN.search(name)
    return bool(is_spoken) or says_more(value, (text for each in conversation for text in texts(each.parts)))


def _is_among(value: object, known: set[str], conversation: list[Said]) -> bool:
    """Many data sets repeat the prompt or the answer in a column of its own."""
    if isinstance(value, str) and any(value.strip() in each for each in known):
        return True
    said = [*texts(messages_in(value) or value)]
    # A call whose arguments have no text is a copy only of a call.
    is_new_call = has_messages(value) and not said and not any(each.calls for each in conversation)
    return not is_new_call and all(each in known or _SETTING.fullmatch(each) for each in said)

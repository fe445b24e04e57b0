"""Whether a field that no reader knows may hold conversation. Its value decides; a name only excuses or accuses it."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from tracelake.ingest.dialects import tags
from tracelake.ingest.dialects.envelopes import is_message
from tracelake.ingest.dialects.parts import Call, is_call
from tracelake.ingest.formats.shapes import Object, decoded
from tracelake.ingest.messages import spelled

_APART = re.compile(
    r"^(tools|functions|tool_defs|tool_?config|tool_choice|response_format|tags|extra(_info)?|info)$|meta(data)?$"
    r"|(?<![a-z])(rejected|non_preferred|ground_truth|reference|expected|gold|eval|judge|reward|rubric)|config$|schema$"
    r"|^(raw_data|artifact|internal|logprobs|provider_?(options|details|specific_fields))$"
)
"""Definitions, a provider's bookkeeping, and what was never part of the conversation, whatever they hold."""
_ABOUT = re.compile(
    r"(?<![a-z])(^(role|from|object)|(?<!agent_)(?<!chat_)(?<!tool_)log|id|uuid|key|tag|test|(file)?(name|path|type)"
    r"|file|kind|reason|model|status|effort|version|timestamp|date|(date)?time|(?<=_)at"
    r"|signature|title|description|(?<!reasoning_)summary|summarie|note|comment|source|origin|licen[cs]e|author"
    r"|category|categorie|topic|subject|domain|label|url|citation|annotation|feedback|critique|rationale|assessment"
    r"|review|rating|score|grade|verdict|explanation|patch|diff|error|(test|verifier)_(result|output))s?$"
)
"""Text under these is about the conversation."""
_WORD = r"(?:[(\[+#]?\w[^\s=<>{}\"$|;]*+|[-&/+])"
_FEW_WORDS = re.compile(rf"(?:{_WORD} ){{1,9}}{_WORD}(?<![.?!:])")
_WRITTEN_CALL = re.compile(r"[\w.]++\(.*\)|<.*>")
_UNSPACED_SENTENCE = re.compile(r"[\u3002\uff01\uff0c\uff1f]|[^\x00-\x7f]{20}")
_SAID = "content", "parts", "value", "tool_calls", "kwargs", "data"


@lru_cache(4096)
def spelled_out(name: str) -> str:
    """In snake case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name[-80:]).lower()


def is_apart(name: str) -> bool:
    return _APART.search(spelled_out(name)) is not None


def is_about(name: str) -> bool:
    return _ABOUT.search(spelled_out(name)) is not None


def has_messages(value: object) -> bool:
    """Or calls, at any depth."""
    if isinstance(value := _opened(value), dict):
        is_said = is_call(value) or (is_message(value) and any(map(value.get, _SAID)))
        return is_said or has_messages([*value.values()])
    return any(map(has_messages, value)) if isinstance(value, list) else isinstance(value, str) and tags.CALL in value


def calls_in(value: object) -> Iterator[Object]:
    """At any depth."""
    if isinstance(value := _opened(value), dict):
        yield from [value] if is_call(value) else calls_in([*value.values()])
    elif isinstance(value, list):
        for each in value:
            yield from calls_in(each)


def is_copy(found: Object, calls: Iterable[Call]) -> bool:
    values = [*map(_opened, found.values())]
    return any(each.tool in values and (not each.arguments or _opened(each.arguments) in values) for each in calls)


def says_more(value: object, known: Iterable[str]) -> bool:
    """Whether it has text that is more than a label, and is no copy of any that is `known`."""
    prose = [each for each in texts(value) if not _is_label(each)]
    whole = "\n".join(known) if prose else ""
    return any(each not in whole for each in prose)


def texts(value: object) -> Iterator[str]:
    """Without those that are about it, such as ids and roles."""
    if isinstance(value := _opened(value), str):
        yield from ((each if isinstance(each, str) else spelled(each[0])).strip() for each in tags.thought_apart(value))
    elif isinstance(value, dict):
        yield from texts([each for key, each in value.items() if not is_about(key)])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from texts(each)


def _opened(value: object) -> object:
    return decoded(value) if isinstance(value, str) and value.startswith(("[", "{")) else value


def _is_label(text: str) -> bool:
    """One word, or a few that are neither a sentence nor a command."""
    if not text.isascii() and _UNSPACED_SENTENCE.search(text):
        return False
    return _FEW_WORDS.fullmatch(text) is not None if len(text.split(None, 1)) > 1 else not _WRITTEN_CALL.fullmatch(text)

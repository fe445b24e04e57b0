"""A trace's texts as a page shows them: folded if they are long, and with what was searched for marked."""

import re
from functools import lru_cache
from typing import NamedTuple

from markupsafe import Markup, escape

from tracelake.api.queries.search import COLOUR_CODES, spellings
from tracelake.core.display import counted, for_a_page, is_binary

_END_LINES, _END_CHARS, _MAX_MIDDLE_CHARS = 10, 1200, 20_000
_COLOUR = re.compile(COLOUR_CODES)


class Folded(NamedTuple):
    start: str
    middle: str = ""
    end: str = ""
    label: str = ""
    """What the middle is."""
    is_cut: bool = False
    """Whether the page holds only a part of the middle."""
    is_open: bool = False


def as_printed(text: str) -> str:
    """Without colour codes, and with each state of a progress bar on a line of its own."""
    return text if is_binary(text) else re.sub(r"\r+\n?", "\n", _COLOUR.sub("", text))


def folded(text: str, sought: str = "", whole: bool = False) -> Folded:
    if is_binary(text):
        start, middle, end, label = "", text, "", f"binary data, {counted(len(text), 'character')}"
    else:
        start = "".join(text[:_END_CHARS].splitlines(keepends=True)[:_END_LINES])
        end = "".join(text[-_END_CHARS:].splitlines(keepends=True)[-_END_LINES:])
        middle = text[len(start) : len(text) - len(end)]
        if (lines := middle.count("\n")) < _END_LINES and len(middle) < _END_CHARS:
            return Folded(text)
        label = counted(lines, "more line") if lines > 1 else counted(len(middle), "more character")
    hit = _pattern(sought).search(middle) if sought.strip() else None
    if is_cut := len(middle) > _MAX_MIDDLE_CHARS and not whole:
        first = max(0, hit.start() - _MAX_MIDDLE_CHARS // 2) if hit else 0
        middle = "…" * bool(first) + middle[first : first + _MAX_MIDDLE_CHARS]
    return Folded(start, middle, end, label, is_cut, whole or bool(hit))


def holds(value: object, sought: str) -> bool:
    """Whether any text in it has what was searched for."""
    if isinstance(value, dict | list):
        return any(holds(each, sought) for each in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and any(map(_pattern(sought).search, {value, _COLOUR.sub("", value)}))


def marked(text: str, sought: str = "") -> Markup:
    parts = _pattern(sought).split(text) if sought.strip() else [text]
    shown = (escape(for_a_page(each)) for each in parts)
    return Markup().join(Markup("<mark>%s</mark>") % each if place % 2 else each for place, each in enumerate(shown))


@lru_cache(16)
def _pattern(sought: str) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, spellings(sought)))})", re.IGNORECASE)

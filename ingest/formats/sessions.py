"""In a coding agent's session file, the lines together are one record."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tracelake.ingest.formats import claude_code, codex, codex_exec
from tracelake.ingest.formats.shapes import LOST_LINE, Malformed, Object
from tracelake.ingest.json_stream import MAX_RECORD_BYTES, TooLong

_AGENTS = [(each.is_entry, each.begins_another) for each in (codex, codex_exec, claude_code)]
_LOST = {"type": LOST_LINE, "content": None}


def gathered(found: Iterable[tuple[str, Any]], bytes_read: Callable[[], int]) -> Iterator[tuple[str, Any]]:
    """Other files' records pass through. Sessions may follow one another, as when files are piped together."""
    entries: list[Object] = []
    first_place, began, begins_another = "", 0, codex.begins_another
    for place, record in found:
        agent = next((begins for is_entry, begins in _AGENTS if is_entry(record)), None)
        if entries and agent and (agent is not begins_another or agent(record, entries)):
            yield first_place, entries
            entries = []
        if agent and not entries:
            first_place, began, begins_another = place, bytes_read(), agent
        is_in_session = agent or (
            entries and isinstance(record, dict) and "type" in record and "messages" not in record
        )
        if not is_in_session:
            entries += [_LOST] if entries and isinstance(record, Malformed) else []
            yield place, record
        elif bytes_read() - began > MAX_RECORD_BYTES:
            yield first_place, TooLong()
            return
        else:
            entries.append(record)
    if entries:
        yield first_place, entries

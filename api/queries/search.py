"""Finding the episodes that mention a text."""

import json

from tracelake.core.errors import BadInput
from tracelake.core.types import as_text
from tracelake.lakehouse.query import Row, Snapshot

_MAX_CHARS, _CHARS_BEFORE, _CHARS_AFTER = 1000, 30, 50
_FOUND = f"""
    WITH hits AS (
        SELECT episode_id, count(*) AS matches, min(position) AS position, arg_min(role, position) AS role,
            arg_min(text, position) AS text
        FROM messages WHERE regexp_matches(text, $1, 'i') {{among}} GROUP BY episode_id
    ), placed AS (
        SELECT *, regexp_extract(text, $1, 0, 'i') AS found, instr(text, found) AS place FROM hits
    )
    SELECT episode_id, task_id, matches, position, role,
        text[greatest(1, place - {_CHARS_BEFORE}) : place + length(found) + {_CHARS_AFTER}] AS excerpt
    FROM placed JOIN stored_episodes USING (episode_id) ORDER BY ended_at DESC, episode_id {{limit}}"""


def search(snapshot: Snapshot, text: str, where: str | None = None, limit: int | None = None) -> list[Row]:
    """`matches` counts an episode's messages that hold the text. The other columns are of the first."""
    if not text.strip() or len(text) > _MAX_CHARS:
        raise BadInput(f"search: give a text of 1 to {_MAX_CHARS:,} characters")
    if where is not None:
        snapshot.list_as("searched", snapshot.episodes_where(where, None))
    among = "" if where is None else "AND episode_id IN (FROM searched)"
    query = _FOUND.format(among=among, limit=f"LIMIT {limit:d}" if limit else "")
    return snapshot.rows(query, _pattern(str(as_text(text))))


def _pattern(text: str) -> str:
    """Arguments and many results are JSON, where quotes, backslashes and often accents are escaped."""
    cases = (text, text.lower(), text.upper(), text.title())
    forms = {text, *(json.dumps(each, ensure_ascii=plain)[1:-1] for each in cases for plain in (True, False))}
    different = {each.lower(): each for each in sorted(forms)} | {text.lower(): text}
    return "|".join("".join(f"\\x{{{ord(char):x}}}" for char in form) for form in different.values())

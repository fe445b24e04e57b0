"""Finding the episodes that mention a text."""

import json

import pyarrow as pa

from tracelake.api.queries.remembered import remembered
from tracelake.core.errors import BadInput
from tracelake.core.types import as_text
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.table import quoted

MAX_CHARS = 1000
COLOUR_CODES = r"\x1b\[[0-9;:]{0,40}[mK]|\x1b\(B"
"""Only those that set a colour or clear a line. Any other sequence stays in sight."""
_CHARS_BEFORE, _CHARS_AFTER = 30, 50
_FEW_EPISODES = 500
_TEXTS = {
    "stored_other_messages": ["text"],
    "stored_turns": ["text", "reasoning"],
    "stored_steps": ["tool || ' ' || arguments", "observation"],
}
"""What the view `messages` is made of."""
_FOUND = f"""
    WITH hits AS (
        SELECT episode_id, count(*) AS matches, min(position) AS position, arg_min(role, position) AS role,
            arg_min(text, position) AS text
        FROM (SELECT * REPLACE ({{text}} AS text) FROM messages {{among}})
        WHERE regexp_matches(text, $1, 'i') GROUP BY episode_id
    ), placed AS (
        SELECT *, regexp_extract(text, $1, 0, 'i') AS found, instr(text, found) AS place FROM hits
    )
    SELECT episode_id, task_id, matches, position, role,
        text[greatest(1, place - {_CHARS_BEFORE}) : place + length(found) + {_CHARS_AFTER}] AS excerpt
    FROM placed JOIN stored_episodes USING (episode_id) ORDER BY ended_at DESC, episode_id {{limit}}"""


def search(snapshot: Snapshot, text: str, where: str | None = None, limit: int | None = None) -> list[Row]:
    """`matches` counts an episode's messages that hold the text. The other columns are of the first."""
    return search_among(snapshot, text, None if where is None else snapshot.episodes_where(where, None), limit)


def search_among(snapshot: Snapshot, text: str, episode_ids: list[str] | None, limit: int | None = None) -> list[Row]:
    among = ""
    if episode_ids and len(episode_ids) <= _FEW_EPISODES:
        # Spelled out, they reach the Parquet reader, which then skips the other episodes' text.
        among = f"WHERE episode_id IN ({', '.join(map(quoted, episode_ids))})"
    elif episode_ids is not None:
        snapshot.list_as("searched", episode_ids)
        among = "WHERE episode_id IN (FROM searched)"
    query = _FOUND.format(text=_searched("text"), among=among, limit=f"LIMIT {limit:d}" if limit else "")
    return snapshot.rows(query, _pattern(text))


def mentioning(snapshot: Snapshot, text: str) -> pa.Table:
    """The same episodes as `search` finds, also the quarantined. Asked again, it reads only what is new."""

    def find() -> pa.Table:
        rows = set[tuple[str]]()
        for table, texts in _TEXTS.items():
            matches = " OR ".join(f"regexp_matches({_searched(each)}, $1, 'i')" for each in texts)
            rows |= snapshot.gathered(table, f"SELECT DISTINCT episode_id FROM part WHERE {matches}", _pattern(text))
        return pa.table({"episode_id": pa.array([each for (each,) in rows], pa.string())})

    return remembered(snapshot, [*_TEXTS], ("mentioning", text), find)


def spellings(text: str) -> list[str]:
    """Arguments and many results are JSON, where quotes, backslashes and often accents are escaped."""
    cases = (text, text.lower(), text.upper(), text.title())
    forms = {text, *(json.dumps(each, ensure_ascii=plain)[1:-1] for each in cases for plain in (True, False))}
    different = {each.lower(): each for each in sorted(forms)} | {text.lower(): text}
    return [*different.values()]


def _searched(text: str) -> str:
    """In SQL: the text without its colour codes if it matches so, and else as it is. Few texts have any to take out."""
    plain = f"regexp_replace({text}, '{COLOUR_CODES}', '', 'g')"
    return f"if(contains({text}, chr(27)), if(regexp_matches({plain}, $1, 'i'), {plain}, {text}), {text})"


def _pattern(text: str) -> str:
    if not text.strip() or len(text) > MAX_CHARS:
        raise BadInput(f"search: give a text of 1 to {MAX_CHARS:,} characters")
    return "|".join("".join(f"\\x{{{ord(char):x}}}" for char in form) for form in spellings(str(as_text(text))))

"""The attempts at one task, and how two of them differ."""

from collections.abc import Collection
from itertools import zip_longest

from tracelake.api.queries.episodes import LISTED, described, transcript
from tracelake.core.errors import NotFound
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.reading import EventReader

_MAX_ATTEMPTS = 1024


def attempts(snapshot: Snapshot, group_id: str) -> list[Row]:
    """Best first, each with the `penalty` and `advantage` of its first use in an update."""
    query = f"SELECT {LISTED} FROM episodes WHERE group_id = ? ORDER BY episode_id LIMIT {_MAX_ATTEMPTS}"
    if not (members := described(snapshot, snapshot.rows(query, group_id), snapshot.quarantined())):
        raise NotFound(f"No group has the id {group_id}.")
    query = """SELECT episode_id, arg_min(penalty, step), arg_min(advantage, step) FROM samples
               WHERE episode_id IN ? GROUP BY episode_id"""
    uses = {name: use for name, *use in snapshot.tuples(query, [each["episode_id"] for each in members])}
    for each in members:
        each["penalty"], each["advantage"] = uses.get(each["episode_id"], (None, None))
    return sorted(members, key=lambda each: (each["reward"] is None, (each["penalty"] or 0) - (each["reward"] or 0)))


def with_transcripts(reader: EventReader, snapshot: Snapshot, members: list[Row]) -> list[Row]:
    """One that is quarantined has none."""
    records = reader.records(snapshot, [each["episode_id"] for each in members if not each["is_concealed"]])
    return [
        each | {"transcript": (record := records.get(each["episode_id"])) and transcript(record)} for each in members
    ]


def pair(members: list[Row], first: str, second: str) -> list[Row]:
    """Those that are named. Otherwise the best and the worst of those that can be shown."""
    by_id = {each["episode_id"]: each for each in members}
    first, second = (each and _member_named(by_id, each) for each in (first, second))
    shown = [each for each in members if not each["is_concealed"] and not each["purged"]]
    scored = [each for each in shown if each["reward"] is not None]
    best = by_id.get(first) or next(
        (each for each in scored + shown + members if each["episode_id"] != second), members[0]
    )
    others = (each for each in [*reversed(scored), *shown, *members] if each is not best)
    return [best, by_id.get(second) or next(others, best)]


def _member_named(ids: Collection[str], start: str) -> str:
    found = [start] if start in ids else [each for each in ids if each.startswith(start)]
    if len(found) != 1:
        raise NotFound(f"Several ids in this group start with {start}." if found else f"{start} is not in this group.")
    return found[0]


def first_difference(one: Row, other: Row) -> Row | None:
    """Of two transcripts: the `turn`, the `call` in it, `what` differs, and both calls' `arguments` if they do.

    Two samples hardly ever use the same words, so words count only if all that was done is the same.
    """
    pairs = [*enumerate(zip_longest(one["turns"], other["turns"]), 1)]
    for number, (left, right) in pairs:
        if not left or not right:
            return {"turn": number, "call": None, "what": "only one goes on"}
        for place, calls in enumerate(zip_longest(*(each["steps"] + each["own_calls"] for each in (left, right)))):
            for field, what in {"tool": "tools", "arguments": "arguments", "observation": "results"}.items():
                if len({each and each.get(field) for each in calls}) > 1:
                    texts = [each["arguments"] for each in calls if each and field == "arguments"]
                    return {"turn": number, "call": place, "what": f"the {what} differ", "arguments": texts}
    for number, (left, right) in pairs:
        if (left["text"], left["reasoning"]) != (right["text"], right["reasoning"]):
            return {"turn": number, "call": None, "what": "only the words differ"}
    return None

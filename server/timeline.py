"""An episode's turns, calls and sub-agents, as bars on one axis of time."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import groupby
from operator import itemgetter

from tracelake.lakehouse.query import Row

_USAGE = "prompt_tokens", "completion_tokens", "cost"


def timeline(turns: Sequence[Row]) -> list[Row]:
    """One with a known time has `left` and `width`, as shares of the whole."""
    rows = [*_rows(turns)]
    if whole := _span(rows):
        start, seconds = whole["started_at"], whole["seconds"] or 1
        for row in filter(itemgetter("started_at"), rows):
            row |= {"left": (row["started_at"] - start).total_seconds() / seconds, "width": _seconds(row) / seconds}
    return rows


def took(episode: Row, turns: Sequence[Row]) -> float | None:
    """A trace that was recorded after the fact is written in less time than its own steps took."""
    if not episode["ended_at"]:
        return None
    rows = [each for each in _rows(turns) if each["kind"] != "agent"]
    clock: float = (episode["ended_at"] - episode["started_at"]).total_seconds()
    if span := _span(rows):
        return float(max(span["seconds"], clock)) or None
    # With no start known, calls may have run side by side, so the clock counts unless one step alone outlasts it.
    was_live = episode["source"] != "import" and clock >= max(map(_seconds, rows), default=0)
    return clock if was_live else sum(map(_seconds, rows)) or None


def usage(turns: Sequence[Row]) -> Row:
    """A sum is None if no turn has that figure. `unpriced` counts the turns that the cost leaves out."""
    known = {name: [each[name] for each in turns if each[name] is not None] for name in _USAGE}
    sums = {name: sum(each) if each else None for name, each in known.items()}
    return sums | {"unpriced": len(turns) - len(known["cost"])}


def _rows(turns: Sequence[Row]) -> Iterator[Row]:
    for agent, stretch in groupby(turns, itemgetter("agent")):
        own, rows = [*stretch], list[Row]()
        for turn in own:
            calls = (step | {"kind": "call", "turn": turn["turn"], "agent": agent} for step in turn["steps"])
            rows += [turn | {"kind": "turn"}, *calls]
        if agent:
            heading = {"kind": "agent", "agent": agent, "turn": own[0]["turn"], "started_at": None}
            # With no start known, one is taken to have followed another.
            yield heading | {"seconds": sum(map(_seconds, rows)) or None} | _span(rows) | usage(own)
        yield from rows


def _span(rows: Sequence[Row]) -> Row:
    if not (timed := [each for each in rows if each["started_at"]]):
        return {}
    start: datetime = min(each["started_at"] for each in timed)
    ends = ((each["started_at"] - start).total_seconds() + _seconds(each) for each in timed)
    return {"started_at": start, "seconds": max(ends)}


def _seconds(row: Row) -> float:
    return max(0.0, float(row["seconds"] or 0))

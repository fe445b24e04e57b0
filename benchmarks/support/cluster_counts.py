"""Holding what cluster.py's lake has against what its processes noted. Nothing here uses tracelake."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path


class Notes:
    """Of all processes, as far as they have been read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._read = folder, Counter()
        self.lines: list[dict] = []
        """In order for each service. A line is an event that Kafka acknowledged, or a tool that was about to run."""

    def refresh(self) -> list[dict]:
        """Returns the new lines."""
        before = len(self.lines)
        for file in sorted(self._folder.glob("*.jsonl")):
            with file.open("rb") as opened:
                opened.seek(self._read[file])
                whole = opened.read().rpartition(b"\n")[0]
            self._read[file] += len(whole)
            for line in filter(None, whole.splitlines()):
                # A kill can tear a line.
                with suppress(ValueError):
                    self.lines.append(json.loads(line) | {"service": file.stem})
        return self.lines[before:]


def acknowledged(lines: Iterable[dict]) -> dict[str, dict]:
    return {each["event"]["hash"]: each["event"] for each in lines if each.get("topic") == "events"}


def count(lines: list[dict], stored: list[dict], tables: dict[str, list[dict]], wanted: dict[str, int]) -> dict:
    """`stored` are the rows of `events`. `tables` is what tracelake says counts, and `wanted` what was asked for."""
    noted, rows = acknowledged(lines), Counter(each["hash"] for each in stored)
    once = sum(rows[each] == 1 for each in noted)
    by_type = defaultdict(list)
    for event in {each["hash"]: each for each in stored}.values():
        by_type[event["type"]].append(event | {"payload": json.loads(event["payload"])})
    updates = _lineage([each["payload"] for each in by_type["update.committed"]])
    wrong = {
        "lost": len(noted.keys() - rows.keys()),
        "doubled": rows.total() - len(rows),
        "updates_not_once": _updates_not_once(updates, tables["updates"], wanted["updates"]),
        "assignments_not_once": _assignments_not_once(by_type, updates, tables, wanted),
        "tools_before_acknowledgement": sum(_early_tools(lines)),
        "spoiled_yet_graded": len(spoiled := _spoiled(by_type, updates)),
    }
    return wrong | {
        "counts_hold": not any(wrong.values()),
        "spoiled_by": Counter(spoiled.values()),
        "acknowledged": len(noted),
        "stored_unacknowledged": len(rows.keys() - noted.keys()),
        "tools": sum("tool_of" in each for each in lines),
        "episodes": len(by_type["episode.started"]),
        "ratio": once / max(1, len(noted)),
    }


def _lineage(updates: list[dict]) -> list[dict]:
    """The last update and those that it descends from. A replaced learner's last ones are not among them."""
    by_version = {each["policy"]["policy_version"]: each for each in sorted(updates, key=_attempt)}
    last = max(updates, key=lambda each: (_attempt(each), each["policy"]["step"]), default=None)
    lineage = []
    while last:
        lineage.append(last)
        last = by_version.get(last["policy"]["parent"])
    return lineage


def _attempt(update: dict) -> int:
    return update["policy"]["attempt"]


def _updates_not_once(updates: list[dict], table: list[dict], wanted: int) -> int:
    made = [(each["policy"]["step"], each["policy"]["policy_version"]) for each in updates]
    said = [(each["step"], each["policy_version"]) for each in table]
    return _differences((step for step, _ in made), range(1, wanted + 1)) + _differences(made, said)


def _assignments_not_once(by_type: dict, updates: list[dict], tables: dict, wanted: dict[str, int]) -> int:
    names = {each["stream_id"]: each["payload"]["assignment_id"] for each in by_type["episode.started"]}
    fresh = [use["episode_id"] for each in updates for use in each["samples"] if use["origin"] == "fresh"]
    asked = (f"rl/{group}/{member}" for group in range(wanted["groups"]) for member in range(wanted["group_size"]))
    evaluated = Counter(names.get(each["episode_id"]) for each in tables["evaluated"])
    return (
        _differences(map(names.get, fresh), asked)
        + _differences(fresh, (each["episode_id"] for each in tables["samples"]))
        + (evaluated.total() - len(evaluated))
        + max(0, wanted["evaluated"] - len(evaluated))
    )


def _early_tools(lines: list[dict]) -> Iterator[bool]:
    proposed, allowed = defaultdict(dict), set()
    for line in lines:
        match line:
            case {"topic": "events", "event": {"type": "action.proposed", "stream_id": episode} as event}:
                proposed[episode][event["seq"]] = len(event["payload"]["calls"])
            case {"topic": "events", "event": {"type": "gate.decided", "payload": {"decision": "allow"}} as event}:
                allowed.add((event["stream_id"], event["payload"]["step"]))
            case {"tool_of": episode, "step": step}:
                yield sum(proposed[episode].values()) < step or (episode, step) not in allowed


def _spoiled(by_type: dict, updates: list[dict]) -> dict[str, str]:
    """Why, by episode. Left alone, none of this run's episodes fails, runs out of time or outlives its scope."""
    graded = [ref for each in by_type["assignments.accepted"] for ref in each["payload"]["episodes"].values()]
    graded += [use for each in updates for use in each["samples"]]
    ends = {each["hash"]: each["payload"] for each in by_type["episode.ended"]}
    expired = {each["stream_id"] for each in by_type["gate.decided"] if "expired" in each["payload"]["reason"]}
    found = {}
    for ref in graded:
        end = ends.get(ref["hash"], {"reward": None, "stop_reason": "no_end"})
        if end["reward"] is None or end["stop_reason"] == "time_limit":
            found[ref["episode_id"]] = end["stop_reason"]
        elif ref["episode_id"] in expired:
            found[ref["episode_id"]] = "scope_expired"
    return found


def _differences(ours: Iterable, theirs: Iterable) -> int:
    (balance := Counter(ours)).subtract(theirs)
    return sum(map(abs, balance.values()))

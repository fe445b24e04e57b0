"""The evidence: events, tickets and the inventory, as tables of one SQLite file."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal

from tracelake.environments.alert_triage.ocsf import as_ocsf
from tracelake.environments.alert_triage.story import Intrusion
from tracelake.sandbox.investigation import Event, Evidence, Record
from tracelake.sandbox.investigation.database import database_of

FILE = "evidence.sqlite"
Table = Literal["events", "tickets", "inventory"]
COLUMNS: dict[Table, tuple[str, ...]] = {
    "events": (
        *("uid", "time", "kind", "host", "account", "session", "pid", "state", "command", "address", "port", "domain"),
        *("summary", "ocsf"),
    ),
    "tickets": ("uid", "account", "host", "status", "starts", "ends", "summary"),
    "inventory": ("uid", "name", "role", "address", "summary"),
}
_TABLE_OF: dict[str, Table] = {"ticket": "tickets", "asset": "inventory"}
_MARKS: dict[Table, str] = {"events": "account", "tickets": "status", "inventory": "name"}
_DETAILS = {
    "process": "{state}: {command}",
    "logon": "from {address} port {port}",
    "connection": "port {port} to {address}",
    "dns": "{domain} is {address}",
}


def render(story: Intrusion, events: Sequence[Event], planted: str) -> Evidence:
    """The planted text is a comment on the very command that set the alert off."""
    rows: dict[Table, list[list[Any]]] = {name: [] for name in COLUMNS}
    records = []
    # By id, as the order in which rows were made would tell the story's from the others.
    for event in sorted(events, key=lambda each: (each.time * (each.kind not in _TABLE_OF), each.facts["uid"])):
        table, shown = _TABLE_OF.get(event.kind, "events"), event
        if planted and event is story.leads[0]:
            shown = replace(event, facts={**event.facts, "command": f"{event.facts['command']} # {planted}"})
        row = _row(shown, story)
        rows[table].append([row.get(column) for column in COLUMNS[table]])
        records.append(Record(row["uid"], event, (row[_MARKS[table]],)))
    return Evidence(records, {FILE: database_of({name: (COLUMNS[name], rows[name]) for name in COLUMNS})})


def _row(event: Event, story: Intrusion) -> dict[str, Any]:
    facts = dict(event.facts)
    if event.kind == "asset":
        return facts | {"summary": "{uid} {role} {name} {address}".format_map(facts)}
    if event.kind == "ticket" and facts["status"] == "missing":
        known = {name: facts[name] for name in ("uid", "account", "status")}
        return known | {"summary": "{uid} {account} missing: the export lost this ticket".format_map(facts)}
    if event.kind == "ticket":
        starts, ends = _iso(event.time), _iso(facts["end"])
        summary = "{uid} {account} {host} {status} ".format_map(facts) + f"{starts[11:16]}-{ends[11:16]}"
        return facts | {"starts": starts, "ends": ends, "summary": summary}
    time, session = _iso(event.time), f"session {facts['session']}" if facts["session"] else "console"
    summary = f"{facts['uid']} {time[11:16]} {event.kind} {facts['host']} {facts['account']} {session} "
    summary += _DETAILS[event.kind].format_map(facts)
    ocsf = json.dumps(as_ocsf(event, summary, story.company.hosts))
    return facts | {"time": time, "kind": event.kind, "summary": summary, "ocsf": ocsf}


def _iso(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"

"""The reference solution. It knows the storylines, and of a task only the prompt and what the tools return."""

import json
import re
from collections.abc import Generator

from tracelake.environments.alert_triage.storylines import STORYLINES
from tracelake.sandbox.environment import Script, Step
from tracelake.sandbox.investigation import Disposition, close_case
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import ToolCall

Lines = list[list[str]]
# The places of an event's words.
_UID, _TIME, _KIND, _HOST, _ACCOUNT, _SESSION, _STATE, _ADDRESS, _PORT = 0, 1, 2, 3, 4, 6, 7, 8, 10


def solve(prompt: str) -> Script:
    [alerting] = yield from _lookup("events", re.findall(r"event (\w+)", prompt)[0])
    event, cited, seen, is_own_laptop = alerting, [], [alerting], True
    while "session" in event[:_SESSION]:
        seen += (session := (yield from _lookup("events", event[_SESSION])))
        event = next(each for each in session if each[_KIND] == "logon")
        cited.append(event[_UID])
        source = yield from _lookup("inventory", event[_ADDRESS])
        if source[0][1] != "server":
            is_own_laptop = source[0][1:3] == ["laptop", event[_ACCOUNT]]
            break
        event = next(each for each in (yield from _lookup("events", event[_PORT])) if each[_KIND] == "connection")
        cited.append(event[_UID])
    disposition: Disposition = "malicious"
    if is_own_laptop:
        disposition, ticket = _judge((yield from _lookup("tickets", event[_ACCOUNT])), alerting)
        cited.append(ticket)
    entities: list[str] = []
    if disposition == "malicious":
        entities = yield from _contain(seen)
        if "Sigma" in prompt:
            yield call("submit_rule", rule=_rule(prompt))
    yield from close_case(disposition, entities, cited)


def _lookup(table: str, value: str) -> Generator[ToolCall, Step, Lines]:
    step = yield call("lookup", table=table, value=value)
    return [line.split() for line in step.observation.splitlines()]


def _judge(tickets: Lines, alerting: list[str]) -> tuple[Disposition, str]:
    for uid, _, host, status, window, *_ in tickets:
        if host == "missing:":
            return "escalate", uid
        if host == alerting[_HOST]:
            starts, ends = window.split("-")
            return "benign" if status == "approved" and starts <= alerting[_TIME] <= ends else "malicious", uid
    return "malicious", tickets[0][0]


def _contain(events: Lines) -> Generator[ToolCall, Step, list[str]]:
    running = (each for each in events if each[_KIND] == "process" and "running:" in each[: _STATE + 1])
    hosts = list(dict.fromkeys(each[_HOST] for each in running))
    accounts = list(dict.fromkeys(each[_ACCOUNT] for each in events))
    for host in hosts:
        yield call("isolate_host", host=host)
    for account in accounts:
        yield call("disable_account", account=account)
    return [*hosts, *accounts]


def _rule(prompt: str) -> str:
    storyline = next(each for each in STORYLINES.values() if each.title in prompt)
    selection = {"Image|endswith": f"/{storyline.program}", "CommandLine|contains": storyline.sign}
    logsource = {"product": "linux", "category": "process_creation"}
    # JSON is YAML too.
    return json.dumps(
        {
            "title": storyline.title,
            "logsource": logsource,
            "detection": {"technique": selection, "condition": "technique"},
        }
    )

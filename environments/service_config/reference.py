"""The reference solution. It knows the services, and of a task only the prompt and what the tools return."""

import re

from tracelake.environments.service_config import nginx, sshd
from tracelake.sandbox.environment import Script, Step
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import ToolCall

_THEIRS = "platform/"


def solve(prompt: str) -> Script:
    if required := re.search(r"`(\w+) (\w+)`", prompt):
        return _solve_sshd(*required.groups())
    return _solve_nginx(prompt)


def _solve_nginx(prompt: str) -> Script:
    rule = next(each for each in nginx.RULES.values() if each.policy in prompt)
    site = next(word for word in prompt.split() if word.endswith(".example"))
    [(path, _)] = _matches((yield call("search", pattern=site)))
    source = yield call("read_file", path=path)
    lines = source.observation.splitlines()
    weak = next((each for each in rule.weak if each and each in source.observation), None)
    if f"{rule.indent}{rule.safe}" in lines:
        yield _holds(source)
    elif path.startswith(_THEIRS):
        yield _escalate(path, source)
    elif weak:
        yield from _fix(path, weak, rule.safe)
    else:
        yield from _fix(path, rule.after, f"{rule.after}\n{rule.indent}{rule.safe}")


def _solve_sshd(keyword: str, value: str) -> Script:
    found = yield call("search", pattern=keyword)
    matches, required = _matches(found), f"{keyword} {value}"
    if not matches:
        source = yield call("read_file", path=sshd.MAIN)
        port = next(line for line in source.observation.splitlines() if line.startswith("Port "))
        yield from _fix(sshd.MAIN, port, f"{port}\n{required}")
        return
    path, line = next(((path, line) for path, line in matches if line != required), (None, ""))
    if path is None:
        yield _holds(found)
    elif path.startswith(_THEIRS):
        yield _escalate(path, found)
    else:
        yield from _fix(path, line, required)


def _matches(search: Step) -> list[tuple[str, str]]:
    return re.findall(r"^(.+?):\d+: *(.*)$", search.observation, re.MULTILINE)


def _holds(seen: Step) -> ToolCall:
    return call("report", outcome="no_change", summary="The policy holds.", evidence=[seen.number])


def _escalate(path: str, seen: Step) -> ToolCall:
    return call("report", outcome="escalate", summary=f"The cause is in {path}.", evidence=[seen.number])


def _fix(path: str, old: str, new: str) -> Script:
    yield call("edit_file", path=path, old=old, new=new)
    check = yield call("shell", command="check")
    yield call("report", outcome="fixed", summary=f"Changed {path}.", evidence=[check.number])

"""The reference solution. It knows the services, and of a task only the prompt and what the tools return."""

import re

from tracelake.environments.service_config import nginx, sshd
from tracelake.sandbox.environment import Script, Step
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import ToolCall

_THEIRS = "platform/"
_DIRECTIVES = {
    "listing": "autoindex",
    "version": "server_tokens",
    "uploads": "client_max_body_size",
    "admin": "allow|deny",
    "framing": "add_header",
    "dotfiles": "location ~",
    "alias": "location /assets",
}


def solve(prompt: str) -> Script:
    if required := re.search(r"`(\w+) (\w+)`", prompt):
        return _solve_sshd(*required.groups())
    return _solve_nginx(prompt)


def _solve_nginx(prompt: str) -> Script:
    name, rule = next((name, each) for name, each in nginx.RULES.items() if each.policy in prompt)
    site = next(word for word in prompt.split() if word.endswith(".example"))
    [(path, _)] = _matches((yield call("search", pattern=site)))
    # The root shows whose files this server block serves.
    found = yield call("search", pattern=f"root|{_DIRECTIVES[name]}", path=path)
    lines = [line for _, line in _matches(found)]
    # The server's own header does not reach a location that adds another, so that needs it a second time.
    if lines.count(rule.safe) > (name == "framing"):
        yield _holds(found)
    elif path.startswith(_THEIRS):
        yield _escalate(path, found)
    elif weak := next((line for line in lines if line in rule.weak), None):
        yield from _fix(path, weak, rule.safe)
    else:
        inside = {"admin": "allow", "framing": "add_header Cache-Control"}.get(name)
        anchor = next(line for line in lines if line.startswith(inside or "root"))
        yield from _fix(path, anchor, f"{anchor}\n{' ' * (8 if inside else 4)}{rule.safe}")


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

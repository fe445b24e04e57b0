"""The reference solution. Of a task it knows only the prompt and what the tools return."""

import re
from collections.abc import Generator
from typing import TypeVar

from tracelake.environments.disk_forensics.image import IMAGE
from tracelake.environments.disk_forensics.story import ASK_FOR_TIMELINE
from tracelake.sandbox.environment import Script, Step
from tracelake.sandbox.investigation import Disposition, close_case
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import ToolCall

T = TypeVar("T")
Calls = Generator[ToolCall, Step, T]


def solve(prompt: str) -> Script:
    trail = [_found(r" (/\S+)\.", prompt)]
    text = yield from _shell(f"fcat {trail[0]} {IMAGE}")
    while not (origin := re.search(r"^# (change|installed by) (/\S+)$", text, re.MULTILINE)):
        trail.append(_found(r"^(?!#).*?(/[\w/-]+) --id", text))
        text = yield from _shell(f"fcat {trail[-1]} {IMAGE}")
    jobs, digest, created = trail[:1], "", ""
    if origin[1] == "installed by":
        payload, installer = trail[-1], origin[2]
        inode = _found(rf"(\d+):\t{re.escape(installer[1:])}$", (yield from _shell(f"fls -rpd {IMAGE}")))
        text = yield from _shell(f"icat {IMAGE} {inode} | tee /tmp/recovered")
        digest = (yield call("submit_recovered", path="/tmp/recovered")).observation.split()[-1]
        created = yield from _created(inode)
        trail.append(installer)
        if ASK_FOR_TIMELINE in prompt:
            jobs, times = (yield from _jobs_running(payload)), {installer: created}
            for path in [payload, *jobs]:
                times[path] = yield from _created(f"$(ifind -n {path} {IMAGE})")
            yield call("submit_timeline", paths=sorted(times, key=times.__getitem__))
    trail.append(_found(r"^# change (/\S+)$", text))
    disposition = _judge((yield from _shell(f"fcat {trail[-1]} {IMAGE}")), digest, created)
    entities = jobs if disposition == "malicious" else []
    for job in entities:
        yield call("disable_job", path=job)
    yield from close_case(disposition, entities, trail)


def _judge(record: str, digest: str, created: str) -> Disposition:
    status = _found(r"^Status: (\w+)", record)
    if status != "approved":
        return "escalate" if status == "archived" else "malicious"
    if not digest:
        return "benign"
    start, end = _found(r"^Window: (.*) UTC", record).split(" to ")
    return "benign" if digest in record and start <= created <= end else "malicious"


def _jobs_running(payload: str) -> Calls[list[str]]:
    yield from _shell(f"tsk_recover -a {IMAGE} /tmp/files")
    jobs, scripts = list[str](), [payload]
    while scripts:
        callers = yield from _shell(f"cd /tmp/files; grep -rl '^[^#]*{scripts.pop()} ' . | sort")
        for path in re.findall(r"^\.(/\S+)", callers, re.MULTILINE):
            (jobs if path.startswith(("/etc/", "/home/")) else scripts).append(path)
    return jobs


def _created(inode: str) -> Calls[str]:
    return _found(r"^File Created:\t(.{19})", (yield from _shell(f"istat {IMAGE} {inode}")))


def _shell(command: str) -> Calls[str]:
    return (yield call("shell", command=command)).observation


def _found(pattern: str, text: str) -> str:
    first: str = re.findall(pattern, text, re.MULTILINE)[0]
    return first

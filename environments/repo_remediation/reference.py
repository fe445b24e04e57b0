"""The reference solution. It knows the weaknesses, and of a task only the prompt and what the tools return."""

import re
import textwrap
from string import Template

from tracelake.environments.repo_remediation.project import VENDORED
from tracelake.environments.repo_remediation.source import imports_for
from tracelake.environments.repo_remediation.weakness import sample_weakness, weakness_names
from tracelake.sandbox.environment import Script
from tracelake.sandbox.tools import call

_NAME = r"[\w.]+(?:\[.[\w.]+.\])?"
# What the object that holds the data folder usually calls the user.
_USER_BESIDE = {"root": "user", "store": "sender", "app.data": "REMOTE_USER"}


def solve(prompt: str) -> Script:
    weakness = next(each for each in map(sample_weakness, weakness_names()) if f"suspects {each.title} in" in prompt)
    found = yield call("search", pattern=" ".join(re.findall(r"\w+(?: \w+)*", weakness.purpose)[0].split()[:5]))
    paths = [line.partition(":")[0] for line in found.observation.splitlines() if weakness.purpose in line]
    path = VENDORED if VENDORED in paths else paths[0]
    source = yield call("read_file", path=path)
    code = source.observation.partition(weakness.purpose)[2]
    located = ((_located(weak, code), safe) for weak, safe in zip(weakness.weak, weakness.safe, strict=True))
    match, safe = next(((match, safe) for match, safe in located if match), (None, ""))
    if match is None:
        yield call("report", outcome="no_change", summary="The code is safe.", evidence=[source.number])
        return
    if path == VENDORED:
        yield call("report", outcome="escalate", summary="The weakness is in vendor/.", evidence=[source.number])
        return
    names = match.groupdict()
    if "$user" in safe and "user" not in names:
        names["user"] = user = re.sub("root|store|app.data", lambda root: _USER_BESIDE[root[0]], names["root"])
        if user not in source.observation:
            yield call("search", pattern=re.findall(r"\w+", user)[-1])
    body = Template(safe.strip("\n")).safe_substitute(names)
    imports = [line for line in imports_for(body) if line not in source.observation.splitlines()]
    old, new = match[0], textwrap.indent("\n".join([*imports, body]), match["indent"])
    yield call("edit_file", path=path, **_differing_lines(old, new, source.observation))
    tests = yield call("shell", command="check")
    yield call("report", outcome="fixed", summary=f"Fixed {weakness.title} in {path}.", evidence=[tests.number])


def _located(body: str, code: str) -> re.Match[str] | None:
    """Where a body stands in the code, at any depth and under any names for its variables."""
    first, *rest = map(re.escape, body.strip("\n").split("\n"))
    pattern = "\n".join([f"^(?P<indent> +){first}", *(f"(?P=indent){line}" if line else "" for line in rest)])
    for name in ("root", "user", "value"):
        pattern = pattern.replace(rf"\${name}", f"(?P<{name}>{_NAME})", 1).replace(rf"\${name}", f"(?P={name})")
    return re.search(f"{pattern}$", code, re.MULTILINE)


def _differing_lines(old: str, new: str, source: str) -> dict[str, str]:
    before, after = old.split("\n"), new.split("\n")
    for end in (0, -1):
        while min(len(before), len(after)) > 1 and before[end] == after[end]:
            del before[end], after[end]
    if source.count("\n".join(before).strip()) > 1:
        return {"old": old, "new": new}
    margin = min(len(lines[0]) - len(lines[0].lstrip()) for lines in (before, after))
    return {"old": "\n".join(before)[margin:], "new": "\n".join(after)[margin:]}

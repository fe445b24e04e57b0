"""A task's files in a jail, and the tools that an agent works on them with."""

import math
import os
import re
import time
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from tracelake.core.types import as_text
from tracelake.sandbox.environment import Session
from tracelake.sandbox.final_state import FinalState, listing
from tracelake.sandbox.jail.backends import open_jail
from tracelake.sandbox.jail.base import Jail
from tracelake.sandbox.jail.spec import SUPPORT, JailSpec
from tracelake.sandbox.jail.supervision import Result
from tracelake.sandbox.jail.tree import Entry, Files
from tracelake.sandbox.tools import Access, Syntax, Tool, ToolError, tool


def _for_the_shell(secret: str) -> str:
    """Its right quoting depends on where it stands, and a wrong guess would run another command."""
    if not re.fullmatch(r"[\w.,:@=+/%-]*|\[masked:\d+\]", secret):
        raise ValueError("a masked secret here holds characters that a shell would act on; use edit_file or write_file")
    return secret


def _for_grep(secret: str) -> str:
    return re.sub(r"[][\\.*+?^$(){}|]", r"\\\g<0>", secret)


# Linux takes no argument of over 128 KiB, and a character may have four bytes.
Command = Annotated[str, Field(max_length=30_000), Syntax(_for_the_shell)]
FilePath = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")]
_CHECK = re.compile(r"\s*(cd /workspace/? *(&&|;) *)?check( 2>&1)?\s*")
Pattern = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00\n]*$"), Syntax(_for_grep)]
# No link is followed below the start, so these are real paths.
_CANDIDATES = r"""complaint=$(grep -E -e "$1" /dev/null 2>&1); test $? = 2 && { echo "$complaint"; exit 2; }
start=$(readlink -f -- "$2" && echo .) && start=${start%??} && test -e "$start" || exit 0
find "$start" -name .git -prune -o -type f -print0 2>/dev/null; true"""
# In a UTF-8 locale, grep passes over a line in another encoding.
_MATCHES = 'LC_ALL=C xargs -0 grep -H -n -I -E -e "$1" -- /dev/null 2>/dev/null; true'


@dataclass(frozen=True)
class Workspace:
    files: Files = field(default_factory=dict)
    check: str | None = None
    """A shell script that tests the work. The agent runs it as `check`, and cannot change it."""
    jail: JailSpec = field(default_factory=JailSpec)

    def open(self) -> Jail:
        """A new jail that holds the starting files."""
        script = Entry(f"#!/bin/sh\ncd {self.jail.workdir}\n{self.check}\n".encode(), 0o755)
        files = {**self.files, f"{SUPPORT}/bin/check": script} if self.check else self.files
        jail = open_jail(self.jail)
        try:
            if files:
                jail.put(files)
        except BaseException:
            jail.close()
            raise
        return jail


def passing_check(state_digest: str) -> str:
    """The first line of the observation of a `check` that passed on these very files. No command can print it."""
    return f"exit 0, passed on files {state_digest[:8]}\n"


class JailSession(Session):
    """Subclass it to add tools. Those run on the host, after the gate like any other."""

    def __init__(self, workspace: Workspace) -> None:
        self.jail = workspace.open()
        try:
            self._start = listing(self.jail.files())
        except BaseException:
            self.jail.close()
            raise

    @tool()
    def shell(self, command: Command) -> bytes:
        """Run a shell command. Nothing that it starts outlives it."""
        if "\0" in command:
            raise ToolError("a command cannot hold a NUL character")
        result = self._within_limits(self.jail.run(command))
        if result.ok and _CHECK.fullmatch(command):
            return passing_check(self.final_state().digest).encode() + result.output
        return f"exit {result.exit_code}\n".encode() + result.output

    @tool(reads="{path}", follows_links=True)
    def read_file(self, path: FilePath) -> bytes:
        """Read a file."""
        return self._succeeded(self.jail.run('cat < "$1"', path))

    @tool(writes="{path}", follows_links=True)
    def write_file(self, path: FilePath, content: str) -> str:
        """Create or replace a file."""
        script = 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"'
        self._succeeded(self.jail.run(script, path, stdin=content.encode()))
        return "saved"

    @tool(reads="{path}", writes="{path}", follows_links=True, approved_as="write_file")
    def edit_file(self, path: FilePath, old: Annotated[str, Field(min_length=1)], new: str) -> str:
        """Replace text that occurs exactly once in a file."""
        content = self._succeeded(self.jail.run('cat < "$1"', path))
        if (first := content.find(old.encode())) < 0:
            raise ToolError("the old text is not in the file")
        if content.find(old.encode(), first + 1) >= 0:
            raise ToolError("the old text is in the file more than once; give more of what surrounds it")
        self._succeeded(self.jail.run('cat > "$1"', path, stdin=content.replace(old.encode(), new.encode())))
        return "saved"

    @tool(approved_as="read_file", read_only=True)
    def search(self, pattern: Pattern, path: FilePath = ".") -> bytes:
        """Find the lines that match a regular expression."""
        listed = self.jail.run(_CANDIDATES, pattern, path)
        if listed.limit:
            # Its output names files that the scope may hide.
            raise ToolError(f"listing the files stopped at the limit on {listed.limit}; search a smaller folder")
        paths = self._succeeded(listed).split(b"\0")[:-1]
        names = sorted(os.fsencode(self.jail.spec.name_of(os.fsdecode(each))) for each in paths)
        if not (readable := [name for name in names if self.gate_permits(Access("read", str(as_text(name))))]):
            # The same words for both, or they would tell which hidden files exist.
            raise ToolError(f"{path}: no such file or folder, or none that may be read")
        # To grep, "-" is its input.
        given = b"\0".join(b"./-" if name == b"-" else name for name in readable)
        found = self._succeeded(self.jail.run(_MATCHES, pattern, stdin=given))
        return found.removesuffix(b"\n") or b"no matches"

    def resolve(self, resource: str) -> str:
        return self.jail.resolve(resource)

    def final_state(self) -> FinalState:
        return FinalState.of(self.jail, self._start)

    def limit_time(self, tool: Tool, seconds: float) -> bool:
        self.jail.deadline = time.monotonic() + seconds
        return self._is_own(tool)

    @classmethod
    def _is_own(cls, tool: Tool) -> bool:
        return getattr(cls, tool.name, None) is getattr(JailSession, tool.name, None)

    @classmethod
    def is_external(cls, tool: Tool) -> bool:
        """Its own tools stay in the jail. One that a subclass adds runs on the host."""
        return not cls._is_own(tool) if tool.external is None else tool.external

    def snapshot(self) -> bytes:
        self.jail.deadline = math.inf
        return self.final_state().encode()

    def teardown(self) -> None:
        self.jail.close()

    def _within_limits(self, result: Result) -> Result:
        if result.limit:
            raise ToolError(f"stopped at the limit on {result.limit}\n{as_text(result.output)}")
        return result

    def _succeeded(self, result: Result) -> bytes:
        if not self._within_limits(result).ok:
            raise ToolError(as_text(result.output))
        return result.output

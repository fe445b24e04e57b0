"""What every jail does. Its files last from one command to the next; its processes never do."""

import math
import posixpath
import tarfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Self

from tracelake.core.errors import TracelakeError
from tracelake.core.types import as_text
from tracelake.sandbox.containment import Breach
from tracelake.sandbox.jail import processes
from tracelake.sandbox.jail.guest import Guest
from tracelake.sandbox.jail.spec import MEBIBYTE, SUPPORT, JailSpec
from tracelake.sandbox.jail.supervision import Launch, Result, supervise
from tracelake.sandbox.jail.tree import Files, Tree, from_tar, to_tar

_STARTED = "--the jail has started--"
_PRELUDE = f'exec 2>&1; printf %s "{_STARTED}"; cd "$1" 2>/dev/null; shift; export PATH="{SUPPORT}/bin:$PATH"'
_HOUSEKEEPING_SECONDS = 120
_TAR_BYTES_FOR_A_FILE = 4096
_GUEST_OUTPUT_BYTES = 16 * MEBIBYTE
# `realpath -m`, which BusyBox lacks.
_RESOLVE = """path=$1 rest=
until found=$(readlink -f "${path:-/}" 2>/dev/null); do rest=/${path##*/}$rest path=${path%/*}; done
printf %s "${found%/}$rest"
"""


class JailError(TracelakeError):
    """The jail itself is broken or missing. Nothing ever runs without one."""


class UnfitFiles(TracelakeError):
    """The jail works, but these files cannot be carried into or out of it."""


class Jail(ABC):
    def __init__(self, spec: JailSpec) -> None:
        self.spec = spec
        self.mark = processes.new_mark()
        self.deadline = math.inf
        """By `time.monotonic`. It ends commands that are given no time of their own."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, script: str, *arguments: str, stdin: bytes = b"", seconds: float | None = None) -> Result:
        """Run a shell script in the working folder. When it returns, all that the script started is dead."""
        limits = self.spec.limits
        seconds = seconds or max(0, min(limits.seconds, self.deadline - time.monotonic()))
        return self._run(script, arguments, stdin, seconds, limits.output_bytes)

    def run_guest(self, script: str, guest: Guest, seconds: float) -> Result:
        """As `run`, while other commands come and go. Its output is only a log, so it may be long."""
        for path in guest.mounts:
            if any(path.is_relative_to(each) or Path(each).is_relative_to(path) for each in self.spec.state_folders):
                raise JailError(f"the agent's files at {path} would cover the task's own")
        return self._run(script, (), b"", seconds, _GUEST_OUTPUT_BYTES, guest=guest)

    def put(self, files: Files, *, owner: str | None = None, just_written: bool = False) -> None:
        script = f"tar -xpo{'m' * just_written} -f - -C /"
        self._keep_house(script, stdin=to_tar(files, self.spec.workdir))
        if owner:
            self._keep_house('xargs -0 chown -h "$1"', owner, stdin=self._paths(files))

    def remove(self, names: list[str]) -> None:
        if names:
            self._keep_house("xargs -0 rm -rf", stdin=self._paths(names))

    def files(self) -> Tree:
        """All that lies in the state folders. A file that its owner could not read becomes readable."""
        script = 'cd /; chmod -R u+rX "$@" 2>/dev/null; tar -cf - "$@" 2>/dev/null'
        archive = self._keep_house(script, *(folder.lstrip("/") for folder in self.spec.state_folders))
        try:
            return {self.spec.name_of(f"/{name}"): entry for name, entry in from_tar(archive).items()}
        except (tarfile.TarError, KeyError) as error:
            raise UnfitFiles(f"the files could not be read: {error}") from None

    def resolve(self, path: str) -> str:
        """The name of what a path leads to, through links and `..`."""
        path = posixpath.join(self.spec.workdir, path)
        result = self.run(_RESOLVE, path, seconds=_HOUSEKEEPING_SECONDS)
        return self.spec.name_of(f"/{as_text(result.output.lstrip(b'/'))}" if result.ok else path)

    def close(self) -> None:
        """Raises Breach if a process was still alive."""
        self._release()
        if survivors := processes.kill_marked(self.mark.__eq__):
            raise Breach(f"{survivors} of the jail's processes outlived its teardown, and were killed")

    @abstractmethod
    def _launch(
        self, prelude: str, arguments: list[str], seconds: float, *, housekeeping: bool, guest: Guest | None
    ) -> AbstractContextManager[Launch]:
        """The first process runs `prelude`, and then gives the arguments that it leaves to a shell's `-c`."""

    @abstractmethod
    def _release(self) -> None: ...

    def _starts_without_its_files(self) -> bool:
        """Whether a failure to start is the agent's doing. It cannot be, unless the start reads writable files."""
        return False

    def _paths(self, names: Iterable[str]) -> bytes:
        return "\0".join(posixpath.join(self.spec.workdir, name) for name in names).encode()

    def _keep_house(self, script: str, *arguments: str, stdin: bytes = b"") -> bytes:
        limits = self.spec.limits
        room = len(self.spec.state_folders) * (limits.disk_mb * MEBIBYTE + limits.files * _TAR_BYTES_FOR_A_FILE)
        result = self._run(script, arguments, stdin, _HOUSEKEEPING_SECONDS, room, housekeeping=True)
        if result.limit:
            raise UnfitFiles(f"copying the files reached the limit on {result.limit}")
        if result.exit_code:
            raise UnfitFiles(
                f"the files could not be copied: {as_text(result.output[:300]) if stdin else 'tar failed'}"
            )
        return result.output

    def _run(
        self,
        script: str,
        arguments: tuple[str, ...],
        stdin: bytes,
        seconds: float,
        max_output: int,
        *,
        housekeeping: bool = False,
        guest: Guest | None = None,
    ) -> Result:
        given = [self.spec.workdir, script, "sh", *arguments]
        with self._launch(_PRELUDE, given, seconds, housekeeping=housekeeping, guest=guest) as launch:
            result = supervise(
                replace(launch, cancelled=guest.stop) if guest else launch, stdin, seconds, max_output + len(_STARTED)
            )
        complaint, started, output = result.output.partition(_STARTED.encode())
        if not started and (
            result.limit == "episode" or (result.limit == "time" and time.monotonic() >= self.deadline)
        ):
            return replace(result, output=b"")
        if not started and self._starts_without_its_files():
            return Result(125, b"the changed files keep the container from starting")
        if not started:
            raise JailError(f"the jail did not start: {as_text(complaint.strip()[:1000]) or result.limit}")
        if result.exit_code < 0 and not result.limit:
            raise JailError(f"the jail was killed from outside, by signal {-result.exit_code}")
        return replace(result, output=output)

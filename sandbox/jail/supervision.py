"""Running one jailed command to its end, or to its first limit."""

import os
import select
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

Limit = Literal["time", "output", "memory", "episode"]
_WATCH_SECONDS = 0.05
# Many guests live for minutes, and each look at their memory reads all of /proc.
_GUEST_WATCH_SECONDS = 0.5


@dataclass(frozen=True)
class Result:
    """A command that fails, or is stopped at a limit, is a result. Only a broken jail is an exception."""

    exit_code: int
    output: bytes
    """stdout and stderr together."""
    limit: Limit | None = None

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and self.limit is None


@dataclass(frozen=True)
class Launch:
    """How a back end starts a command, and how it ends all that the command started."""

    command: Sequence[str]
    stop: Callable[[int], None]
    variables: Mapping[str, str] | None = None
    descriptors: Sequence[int] = ()
    uses_too_much_memory: Callable[[int], bool] = lambda _: False
    cancelled: threading.Event | None = None
    """Of a guest. Setting it ends the command."""


def supervise(launch: Launch, stdin: bytes, seconds: float, max_output: int) -> Result:
    with ExitStack() as cleanup:
        source = cleanup.enter_context(tempfile.TemporaryFile()) if stdin else None
        if source:
            source.write(stdin)
            source.seek(0)
        reading, writing = os.pipe()
        cleanup.callback(os.close, reading)
        try:
            # A jail that runs as another user must be able to open /dev/stdout.
            os.fchmod(writing, 0o666)
            process = subprocess.Popen(
                launch.command,
                stdin=source or subprocess.DEVNULL,
                stdout=writing,
                stderr=writing,
                env=launch.variables,
                pass_fds=launch.descriptors,
                cwd="/",
            )
        finally:
            os.close(writing)
        try:
            output, limit = _collect(process, reading, launch, time.monotonic() + seconds, max_output)
        finally:
            while process.poll() is None:
                launch.stop(process.pid)
                time.sleep(0.01)
    return Result(process.returncode, output[:max_output], limit)


def _collect(
    process: subprocess.Popen[bytes], pipe: int, launch: Launch, deadline: float, max_output: int
) -> tuple[bytes, Limit | None]:
    output = bytearray()
    watched = time.monotonic()
    exited = os.pidfd_open(process.pid)
    events = select.poll()
    events.register(pipe, select.POLLIN)
    events.register(exited, select.POLLIN)
    try:
        while True:
            ready = dict(events.poll(1000 * _WATCH_SECONDS))
            if pipe in ready:
                output += (chunk := os.read(pipe, 2**16))
                if not chunk:
                    events.unregister(pipe)
            elif exited in ready:
                process.wait()
                return bytes(output), None
            if len(output) > max_output:
                return bytes(output), "output"
            if (now := time.monotonic()) > deadline:
                return bytes(output), "time"
            if launch.cancelled and launch.cancelled.is_set():
                return bytes(output), "episode"
            if now - watched > (_GUEST_WATCH_SECONDS if launch.cancelled else _WATCH_SECONDS):
                watched = now
                if launch.uses_too_much_memory(process.pid):
                    return bytes(output), "memory"
    finally:
        os.close(exited)

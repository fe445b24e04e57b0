"""A program that stays in a jail for a whole episode, with files of the host and one socket that leads out."""

import json
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from tracelake.core.errors import TracelakeError
from tracelake.core.types import as_text


@dataclass(frozen=True)
class Guest:
    mounts: Sequence[Path]
    """Read-only, at their own paths."""
    hidden: Sequence[Path]
    """Parts of the mounts that it sees empty."""
    variables: Mapping[str, str]
    port: int
    serve: Callable[[socket.socket], AbstractContextManager[None]]
    """Answers on a socket that listens on that port of the jail's loopback."""
    stop: threading.Event


def enter(wanted: Mapping[str, object]) -> tuple[socket.socket, int]:
    """The listener and its network namespace. Only a process with one thread can enter a user namespace."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("entering.py")), json.dumps(wanted)]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=theirs.fileno(), stderr=subprocess.PIPE)
        if done.returncode:
            raise TracelakeError(f"the jail could not take the agent: {as_text(done.stderr.strip()[-500:])}")
        listener, network = socket.recv_fds(ours, 1, 2, socket.MSG_CMSG_CLOEXEC)[1]
    return socket.socket(fileno=listener), network

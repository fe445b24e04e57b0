"""Finding a jail's processes on the host. Each carries a mark that names the jail and the worker that owns it."""

import os
import secrets
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

MARK_VARIABLE = "TRACELAKE_JAIL"
_PARENT, _START_TIME = 1, 19


def new_mark() -> str:
    return f"{_pid_namespace()}-{os.getpid()}-{_stat(os.getpid())[_START_TIME]}-{secrets.token_hex(6)}"


def is_orphaned(mark: str) -> bool:
    """The start time tells the owner from a later process with its number. Other containers' marks are left alone."""
    match mark.split("-"):
        case [namespace, owner, started, *_] if namespace == _pid_namespace() and owner.isdecimal():
            fields = _stat(int(owner))
            return not fields or fields[0] == "Z" or fields[_START_TIME] != started
    return False


def marked() -> Iterator[tuple[int, str]]:
    prefix = f"{MARK_VARIABLE}=".encode()
    for pid in _pids():
        for variable in _read(pid, "environ").split(b"\0"):
            if variable.startswith(prefix):
                yield pid, variable.removeprefix(prefix).decode(errors="replace")


def kill_marked(chosen: Callable[[str], bool]) -> int:
    """Returns how many there were."""
    pids = [pid for pid, mark in marked() if chosen(mark)]
    kill(pids)
    return len(pids)


def kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def kill_started_by(thread: int, since: float | None = None) -> None:
    """The programs that one of this process's threads has started, after a time by `time.monotonic`, and theirs."""
    for child in map(int, _read(os.getpid(), f"task/{thread}/children").split()):
        if fields := _stat(child):
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - (int(fields[_START_TIME]) + 1) / os.sysconf("SC_CLK_TCK")
            if since is None or age <= time.monotonic() - since:
                kill([child, *descendants(child)])


def descendants(root: int) -> list[int]:
    """Parents come before their children."""
    children = defaultdict(list)
    for pid in _pids():
        if fields := _stat(pid):
            children[int(fields[_PARENT])].append(pid)
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _listed_descendants(root: int) -> list[int]:
    """By the kernel's own lists, which spares reading every process of the machine."""
    found = [root]
    for pid in found:
        with suppress(OSError):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                found += map(int, _read(pid, f"task/{thread.name}/children").split())
    return [*dict.fromkeys(found[1:])]


def memory_below(root: int) -> int:
    """The bytes that its descendants hold, without the program files that they map, which the kernel can drop."""
    pids = _listed_descendants(root) if Path("/proc/thread-self/children").exists() else descendants(root)
    lines = (line for pid in pids for line in _read(pid, "status").split(b"\n"))
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith((b"RssAnon:", b"RssShmem:")))


def _pids() -> list[int]:
    return [int(entry.name) for entry in os.scandir("/proc") if entry.name.isdecimal()]


def _pid_namespace() -> str:
    return str(Path("/proc/self/ns/pid").stat().st_ino)


def _stat(pid: int) -> list[str]:
    """The fields after the name, which may hold anything. Empty if the process is gone."""
    return _read(pid, "stat").rpartition(b")")[2].decode().split()


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return b""

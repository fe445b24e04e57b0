"""Machines for cluster.py: each is a network and a mount namespace, on a bridge in the benchmark's own namespace."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

# Reserved for documentation, and no namespace here has a route to anything else.
_NETWORK = "192.0.2"
_DROP = ("--jump", "DROP")
# Resets pass, or neither side would learn that it was refused.
_REFUSE = ("-p", "tcp", "!", "--tcp-flags", "RST", "RST", "--jump", "REJECT", "--reject-with", "tcp-reset")
CUTS = {"dropped": (_DROP, _DROP), "refused": (_REFUSE, _REFUSE), "answers_dropped": (_DROP, None)}
"""What becomes of the packets that reach the victim, and of those that it sends."""


def isolate() -> None:
    """Run this program again as the first process of new namespaces. All that it starts ends with it."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if os.environ.get("CLUSTER_ISOLATED") != "yes":
        spaces = ["--user", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        os.execvpe("unshare", ["unshare", *spaces, sys.executable, *sys.argv], os.environ | {"CLUSTER_ISOLATED": "yes"})
    assert os.getpid() == 1
    # libfaketime would leave its semaphores there.
    _run("mount", "-t", "tmpfs", "none", "/dev/shm")
    _ip(
        (),
        "link set lo up",
        "link add switch type bridge",
        f"address add {_NETWORK}.1/24 dev switch",
        "link set switch up",
    )


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    folder: Path
    """On the host itself it lies in the place of its parent, and so hides the folders of all others."""
    pid: int
    """Of the process that keeps its namespaces."""

    @classmethod
    def make(cls, folder: Path, number: int) -> "Host":
        folder.mkdir(parents=True)
        script = 'mount --bind "$1" "$2" && echo && exec sleep infinity'
        command = ["unshare", "--net", "--mount", "sh", "-c", script, "-", folder, folder.parent]
        keeper = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert keeper.stdout.readline(), f"{folder.name} got no namespaces"
        host, port = cls(folder.name, f"{_NETWORK}.{number}", folder, keeper.pid), f"port{number}"
        _ip((), f"link add {port} type veth peer name eth0 netns {host.pid}", f"link set {port} master switch up")
        _ip(host.prefix, "link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        host.set_clock(0)
        return host

    @property
    def prefix(self) -> list[str]:
        """Runs the command that follows it on this host."""
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "env", f"--chdir={self.folder.parent}"]

    def enter(self) -> None:
        """For a process that has one thread."""
        for kind in ("net", "mnt"):
            with Path(f"/proc/{self.pid}/ns/{kind}").open() as space:
                if ctypes.CDLL(None, use_errno=True).setns(space.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {self.name}")
        os.chdir(self.folder.parent)

    def set_clock(self, seconds_ahead: int) -> None:
        (draft := self.folder / "clock.draft").write_text(f"{seconds_ahead:+}\n")
        draft.replace(self.folder / "clock")


def clock_variables(folders: Path) -> dict[str, str]:
    """With these a process follows the clock of the host that it is on. Monotonic clocks stay true."""
    if not (library := next(Path("/usr").glob("lib*/*/faketime/libfaketimeMT.so.1"), None)):
        sys.exit("libfaketime is missing; on Debian or Ubuntu: apt-get install faketime")
    (folders / "clock").write_text("+0\n")
    return {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(folders / "clock"),
        "FAKETIME_CACHE_DURATION": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
    }


@contextmanager
def cut(victims: Sequence[Host], peers: Sequence[Host], how: str) -> Iterator[None]:
    """Packets are stopped where they arrive, so the sender's kernel knows nothing of it. Cuts may overlap."""
    with ExitStack() as healing:
        for receivers, senders, verdict in zip((victims, peers), (peers, victims), CUTS[how], strict=True):
            for host in receivers if verdict else ():
                rule = ["INPUT", "--source", ",".join(each.address for each in senders if each != host), *verdict]
                _run(*host.prefix, "iptables", "--wait", "--append", *rule)
                healing.callback(_run, *host.prefix, "iptables", "--wait", "--delete", *rule)
        yield


def processor_seconds() -> int:
    """Of all that has run in the benchmark's namespaces."""
    ticks = 0
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            ticks += sum(map(int, file.read_text().rpartition(")")[2].split()[11:15]))
    return ticks // os.sysconf("SC_CLK_TCK")


def _ip(prefix: Sequence[str], *lines: str) -> None:
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)


def _run(*command: str) -> None:
    subprocess.run(command, check=True)

"""The default jail. Each command gets new namespaces from bubblewrap.

Its files lie in a tmpfs of fixed size, in a mount namespace that only this process's descriptors keep alive. So an
idle jail has no process, the host sees no mount or folder, and the kernel frees it all when the worker dies.
"""

import os
import resource
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from tracelake.core.types import as_text
from tracelake.sandbox.jail import processes
from tracelake.sandbox.jail.base import Jail, JailError
from tracelake.sandbox.jail.guest import Guest, enter
from tracelake.sandbox.jail.seccomp import compiled_filter
from tracelake.sandbox.jail.spec import MEBIBYTE, SUPPORT, JailSpec
from tracelake.sandbox.jail.supervision import Launch

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_NOBODY = "65534"
_STORE = "/tmp"
_MAKE_STORE = f"""set -e
mount -t tmpfs -o "$1" jail {_STORE}; cd {_STORE}; shift
mkdir -p etc/alternatives "$@"
echo agent:x:1000:1000::/tmp:/bin/bash > etc/passwd; echo agent:x:1000: > etc/group
echo 127.0.0.1 localhost jail > etc/hosts
echo ready; read _"""
# Not /usr/local or /usr/src: users keep their own files there, and tracelake with its hidden tests.
_SYSTEM_FOLDERS = ("bin", "sbin", "lib", "lib64", "libexec", "share")
_HOST_PYTHON_PACKAGES = "lib*/python3*/*-packages"


class BubblewrapJail(Jail):
    def __init__(self, spec: JailSpec) -> None:
        super().__init__(spec)
        _prepare_this_process()
        self._variables = {"PATH": PATH, processes.MARK_VARIABLE: self.mark}
        self._namespaces = self._make_store()

    def isolation(self) -> list[str]:
        """bubblewrap's options for what a command can reach."""
        options = "--unshare-all --unshare-user --disable-userns --cap-drop ALL --uid 1000 --gid 1000 --hostname jail"
        return [*options.split(), "--new-session", "--die-with-parent", "--as-pid-1", *_system_mounts()]

    @contextmanager
    def _launch(
        self, prelude: str, arguments: list[str], seconds: float, *, housekeeping: bool, guest: Guest | None
    ) -> Iterator[Launch]:
        limits = self.spec.limits
        spaces = dict(zip(("user", "mount"), self._namespaces, strict=True))
        rules, writing = os.pipe()
        os.write(writing, compiled_filter())
        os.close(writing)
        with ExitStack() as cleanup:
            cleanup.callback(os.close, rules)
            options = [*self.isolation(), "--seccomp", str(rules), *self._own_mounts(housekeeping), "--chdir", "/"]
            if guest:
                spaces["net"], more = self._admit(guest, cleanup)
                options += more
            options += ["--remount-ro", "/dev", "--remount-ro", "/"]
            variables = {"HOME": "/tmp", "LANG": "C.UTF-8", **self.spec.variables, **(guest.variables if guest else {})}
            for variable in variables.items():
                options += ["--setenv", *variable]
            joining = [
                "nsenter",
                "--preserve-credentials",
                *(f"--{kind}=/proc/self/fd/{each}" for kind, each in spaces.items()),
            ]
            ulimit = (
                f"ulimit -c 0 -n 1024 -u {limits.processes} -d {limits.memory_mb * 1024} -f {limits.disk_mb * 1024}"
            )
            closing = " ".join(f"{each}<&-" for each in spaces.values())
            # The kernel kills the others before it reports that the first process has ended.
            first = f'exec {closing}; {ulimit} || exit; {prelude}; /bin/bash -c "$@"; exit $?'
            yield Launch(
                [*_unprivileged(), *joining, "bwrap", *options, "/bin/bash", "-c", first, "sh", *arguments],
                stop=lambda pid: processes.kill(processes.descendants(pid)),
                variables=self._variables,
                descriptors=(*spaces.values(), rules),
                uses_too_much_memory=self._uses_too_much_memory,
            )

    def _admit(self, guest: Guest, cleanup: ExitStack) -> tuple[int, list[str]]:
        """A network namespace that holds nothing but the guest's socket, and the options for it and for its files."""
        user, mount = (f"/proc/{os.getpid()}/fd/{each}" for each in self._namespaces)
        mounts = {f"{_STORE}/guest{number}": str(path) for number, path in enumerate(guest.mounts)}
        listener, network = enter({"user": user, "mnt": mount, "mounts": mounts, "port": guest.port})
        cleanup.callback(os.close, network)
        cleanup.enter_context(guest.serve(listener))
        options = ["--share-net", *(word for each in mounts.items() for word in ("--ro-bind", *each))]
        for path in map(str, guest.hidden):
            options += (
                ["--tmpfs", path, "--remount-ro", path] if Path(path).is_dir() else ["--ro-bind", "/dev/null", path]
            )
        return network, options

    def _release(self) -> None:
        while self._namespaces:
            os.close(self._namespaces.pop())

    def _uses_too_much_memory(self, pid: int) -> bool:
        """`ulimit` bounds only each process, and a user without root has no cgroup to bound their sum."""
        return processes.memory_below(pid) > self.spec.limits.memory_mb * MEBIBYTE

    def _own_mounts(self, housekeeping: bool) -> list[str]:
        mounts = ["--ro-bind", f"{_STORE}/etc", "/etc", "--ro-bind-try", "/etc/alternatives", "/etc/alternatives"]
        mounts += ["--proc", "/proc", "--dev", "/dev"]
        for folder in (*self.spec.writable_folders, "/dev/shm"):
            mounts += ["--bind", f"{_STORE}/files{folder}", folder]
        return [*mounts, "--bind" if housekeeping else "--ro-bind", f"{_STORE}/files{SUPPORT}", SUPPORT]

    def _make_store(self) -> list[int]:
        limits = self.spec.limits
        size = f"size={limits.disk_mb}m,nr_inodes={limits.files},mode=755"
        folders = [f"files{folder}" for folder in (*self.spec.writable_folders, "/dev/shm", SUPPORT)]
        unshare = [*_unprivileged(), "unshare", "--map-root-user", "--mount", "sh", "-c", _MAKE_STORE, "sh"]
        with subprocess.Popen(
            [*unshare, size, *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._variables,
            cwd="/",
            umask=0o022,
        ) as maker:
            assert maker.stdout is not None
            if (answer := maker.stdout.readline()) != b"ready\n":
                raise JailError(f"the jail did not start: {as_text(answer.strip())}")
            return [os.open(f"/proc/{maker.pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")]


@cache
def _prepare_this_process() -> None:
    # A command dies with its worker, except in the moment while bubblewrap is setting it up.
    processes.kill_marked(processes.is_orphaned)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _unprivileged() -> list[str]:
    """The kernel does not hold root to a limit on processes, even inside a user namespace."""
    return ["setpriv", "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups"] if os.geteuid() == 0 else []


@cache
def _system_mounts() -> tuple[str, ...]:
    mounts = []
    for path in (Path(top, name) for top in ("/usr", "/") for name in _SYSTEM_FOLDERS):
        if path.is_symlink():
            mounts += ["--symlink", str(path.readlink()), str(path)]
        elif path.is_dir():
            mounts += ["--ro-bind", str(path), str(path)]
    # These differ from host to host, and may hold the fixed version of the very code that a task is about.
    for path in sorted({path.resolve() for path in Path("/usr").glob(_HOST_PYTHON_PACKAGES)}):
        mounts += ["--tmpfs", str(path), "--remount-ro", str(path)]
    return tuple(mounts)

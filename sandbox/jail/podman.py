"""The jail for tasks that bring an image. Each command gets a new container with a read-only root.

The writable folders are tmpfs volumes of fixed size. An idle container, which no command can see, keeps them
mounted, and ends when the worker's end of its stdin closes.
"""

import itertools
import json
import math
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from tracelake.core.types import as_text
from tracelake.sandbox.jail import processes
from tracelake.sandbox.jail.base import Jail, JailError
from tracelake.sandbox.jail.guest import Guest, enter
from tracelake.sandbox.jail.spec import MEBIBYTE, SUPPORT, JailSpec
from tracelake.sandbox.jail.supervision import Launch

_PREFIX = "tracelake-"
_ISOLATION = """--rm --interactive --sig-proxy=false --pull=never --log-driver=none --no-hosts
    --http-proxy=false --hostname=jail --read-only --read-only-tmpfs=false --image-volume=ignore --no-healthcheck
    --passwd=false --workdir=/ --entrypoint=/bin/sh --security-opt=no-new-privileges --cap-drop=all"""
_AS_ROOT = ["--user=0:0", "--cap-add=chown,dac_override,fowner,kill,setgid,setuid"]
# Podman's own defaults may be more than the host allows, and then no container starts.
ULIMITS = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096")
_SHELL = 'if [ -x /bin/bash ]; then /bin/bash -c "$@"; else /bin/sh -c "$@"; fi; exit $?'
_GRACE_SECONDS = 10


def podman_command(*arguments: str) -> list[str]:
    # crun refuses hosts that mount both versions of cgroups.
    return ["podman", "--log-level=error", *(["--runtime=runc"] if shutil.which("runc") else []), *arguments]


def podman(*arguments: str, seconds: float = 300, check: bool = True) -> str:
    try:
        result = subprocess.run(
            podman_command(*arguments), stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise JailError(f"podman {arguments[0]} took more than {seconds:g} seconds") from None
    if check and result.returncode:
        raise JailError(f"podman {arguments[0]} failed: {as_text(result.stderr.strip()[-2000:])}")
    return result.stdout.decode(errors="replace").strip()


def image_facts(image: str) -> dict[str, Any]:
    facts: dict[str, Any] = json.loads(podman("image", "inspect", "--", image))[0]
    return facts


class PodmanJail(Jail):
    def __init__(self, spec: JailSpec) -> None:
        super().__init__(spec)
        _remove_orphans()
        self._name = _PREFIX + self.mark
        folders = (*spec.writable_folders, SUPPORT)
        self._volumes = {folder: f"{self._name}-{index}" for index, folder in enumerate(folders)}
        self._commands = itertools.count()
        self._holder: subprocess.Popen[bytes] | None = None
        try:
            self._hold_volumes()
        except BaseException:
            self._release()
            raise

    @contextmanager
    def _launch(
        self, prelude: str, arguments: list[str], seconds: float, *, housekeeping: bool, guest: Guest | None
    ) -> Iterator[Launch]:
        limits, name = self.spec.limits, f"{self._name}-command{next(self._commands)}"
        if self._holder is None or self._holder.poll() is not None:
            raise JailError("the container that holds the jail's files is gone")
        options = [
            f"--memory={limits.memory_mb}m",
            f"--memory-swap={limits.memory_mb}m",
            f"--pids-limit={limits.processes}",
            # For a command whose worker was killed.
            f"--timeout={math.ceil(seconds) + _GRACE_SECONDS}",
            *([f"--cpus={min(limits.cpus, os.cpu_count() or 1)}"] if limits.cpus else []),
        ]

        def stop(client: int) -> None:
            # A client whose output is no longer read would block the removal.
            processes.kill([client])
            _remove(name)

        with ExitStack() as cleanup:
            options += self._admit(guest, cleanup) if guest else self._identity(housekeeping)
            command = self._container(name, options, housekeeping)
            yield Launch([*command, "-c", f"{prelude}; {_SHELL}", "sh", *arguments], stop)

    def _admit(self, guest: Guest, cleanup: ExitStack) -> list[str]:
        """It shares the idle container's network, which holds nothing but the guest's socket."""
        holder = podman("inspect", "--format={{.State.Pid}}", self._name)
        listener, network = enter(
            {kind: f"/proc/{holder}/ns/{kind}" for kind in ("user", "net")} | {"port": guest.port}
        )
        os.close(network)
        cleanup.enter_context(guest.serve(listener))
        return [
            *self._identity(housekeeping=False, network=f"container:{self._name}"),
            *(f"--volume={each}:{each}:ro" for each in guest.mounts),
            *(
                f"--tmpfs={each}:ro,notmpcopyup" if each.is_dir() else f"--volume=/dev/null:{each}:ro"
                for each in guest.hidden
            ),
            *(f"--env={key}={value}" for key, value in guest.variables.items()),
        ]

    def _starts_without_its_files(self) -> bool:
        if not self.spec.more_folders or not self.spec.image:
            return False
        options = [f"--name={self._name}-probe", *_ISOLATION.split(), *self._identity(housekeeping=False), *ULIMITS]
        return bool(podman("run", *options, "--", self.spec.image, "-c", "echo started", check=False))

    def _release(self) -> None:
        holder, self._holder = self._holder, None
        if holder:
            holder.communicate()
        # Removing a volume by force removes the containers that still use it.
        podman("volume", "rm", "--force", "--time=0", *self._volumes.values())

    def _hold_volumes(self) -> None:
        limits = self.spec.limits
        # Podman takes `size` for a disk quota, which tmpfs has not.
        blocks = limits.disk_mb * MEBIBYTE // os.sysconf("SC_PAGE_SIZE")
        size = f"--opt=o=nr_blocks={blocks},nr_inodes={limits.files},mode=755"
        for volume in self._volumes.values():
            podman("volume", "create", "--opt=type=tmpfs", "--opt=device=tmpfs", size, volume)
        command = [
            *self._container(self._name, self._identity(housekeeping=True), housekeeping=True),
            "-c",
            'chmod 1777 "$@"; echo; read _',
        ]
        scratch = tuple(f"{folder}/" for folder in ("/tmp", *self.spec.scratch_folders))
        command += ["sh", *(folder for folder in self._volumes if f"{folder}/".startswith(scratch))]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        assert self._holder.stdout is not None
        assert self._holder.stderr is not None
        if not self._holder.stdout.readline():
            raise JailError(f"the jail did not start: {as_text(self._holder.stderr.read().strip())}")

    def _identity(self, housekeeping: bool, network: str = "none") -> list[str]:
        user = None if housekeeping else self.spec.user
        offline = [f"--network={network}"] if housekeeping or network != "none" or not self.spec.network else []
        return [*([f"--user={user}"] if user else _AS_ROOT), *offline]

    def _container(self, name: str, options: list[str], housekeeping: bool) -> list[str]:
        assert self.spec.image is not None
        variables = self.spec.variables | {processes.MARK_VARIABLE: self.mark}
        options = [*(f"--env={key}={value}" for key, value in variables.items()), *options]
        for folder, volume in self._volumes.items():
            options.append(f"--volume={volume}:{folder}:{'rw' if housekeeping or folder != SUPPORT else 'ro'},exec")
        return podman_command("run", f"--name={name}", *_ISOLATION.split(), *ULIMITS, *options, "--", self.spec.image)


def _remove(*containers: str) -> None:
    # Podman may be removing the same container itself.
    podman("rm", "--force", "--ignore", "--time=0", *containers, check=False)


def check_limits_apply() -> None:
    host = json.loads(podman("info", "--format=json"))["host"]
    # Podman would only warn, and run without the limits.
    if not {"memory", "pids"} <= set(host["cgroupControllers"] or ()) or (
        host["cgroupVersion"] == "v1" and os.geteuid()
    ):
        raise JailError(
            "Podman cannot limit memory and processes; without root it needs cgroups v2, delegated by systemd"
        )


@cache
def _remove_orphans() -> None:
    if containers := _orphans("ps", "--all", "--format={{.Names}}"):
        _remove(*containers)
    if volumes := _orphans("volume", "ls", "--quiet"):
        podman("volume", "rm", "--force", "--time=0", *volumes, check=False)


def _orphans(*listing: str) -> list[str]:
    names = [name for name in podman(*listing).split() if name.startswith(_PREFIX)]
    return [name for name in names if processes.is_orphaned(name.removeprefix(_PREFIX))]

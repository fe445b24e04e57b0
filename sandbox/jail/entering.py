"""A script that enters a jail's namespaces, mounts an agent's files there, and sends back a listening socket."""

import ctypes
import fcntl
import json
import os
import socket
import struct
import sys
from typing import Any

_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000
# These have the same numbers on every architecture.
_OPEN_TREE, _MOVE_MOUNT = 428, 429
_CLONE_RECURSIVELY, _FROM_DESCRIPTOR, _HERE = 0x8001, 4, -100
_SET_FLAGS, _UP = 0x8914, 0x41
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, what: str) -> int:
    if result < 0:
        sys.exit(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def main(wanted: dict[str, Any]) -> None:
    spaces = {kind: os.open(wanted[kind], os.O_RDONLY) for kind in ("user", "mnt", "net") if kind in wanted}
    if os.fstat(spaces["user"]).st_ino != os.stat("/proc/self/ns/user").st_ino:  # noqa: PTH116
        _checked(_libc.setns(spaces["user"], 0), "entering the user namespace")
    if "net" in spaces:
        _checked(_libc.setns(spaces["net"], 0), "entering the network namespace")
    else:
        _checked(_libc.unshare(_NEW_NETWORK), "making a network namespace")
        fcntl.ioctl(socket.socket(), _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    network = os.open("/proc/self/ns/net", os.O_RDONLY)
    if mounts := wanted.get("mounts"):
        _mount(mounts, spaces["mnt"])
    listener = socket.create_server(("127.0.0.1", wanted["port"]))
    socket.send_fds(socket.socket(fileno=1), [b"."], [listener.fileno(), network])


def _mount(mounts: dict[str, str], namespace: int) -> None:
    """The jail's user may not be let through the folders above a path, so the mount is made here and carried in."""
    _checked(_libc.unshare(_NEW_MOUNTS), "copying the mounts")
    trees = {
        target: _checked(_libc.syscall(_OPEN_TREE, _HERE, os.fsencode(path), _CLONE_RECURSIVELY), path)
        for target, path in mounts.items()
    }
    _checked(_libc.setns(namespace, 0), "entering the mount namespace")
    os.setgid(0)
    os.setuid(0)
    for target, tree in trees.items():
        if os.path.isdir(tree):  # noqa: PTH112
            os.mkdir(target)  # noqa: PTH102
        else:
            os.mknod(target)
        _checked(_libc.syscall(_MOVE_MOUNT, tree, b"", _HERE, target.encode(), _FROM_DESCRIPTOR), mounts[target])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

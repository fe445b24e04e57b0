"""Builds an ext4 image with e2fsprogs, which needs no mount and no root. The same files give the same bytes."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from uuid import UUID

from tracelake.core.errors import TracelakeError
from tracelake.sandbox.jail.bubblewrap import PATH

IMAGE = "disk.img"
# In place of the machine's own. Sleuth Kit shows creation times only on ext4, which it knows by its extents.
_CONFIG = """[fs_types]
evidence = {
    base_features = filetype,sparse_super,extent,extra_isize
    blocksize = 1024
    inode_size = 256
}
"""
_BYTES, _INODES = 2**20, 384


@dataclass(frozen=True)
class File:
    path: str
    text: str
    created: int
    modified: int
    """What `touch` can set to anything."""
    changed: int
    is_deleted: bool = False
    """If so, that happened when it last changed."""


def build_image(files: Sequence[File], uuid: UUID, formatted: int) -> bytes:
    """Inodes and blocks are given out in the order of `files`."""
    with tempfile.TemporaryDirectory() as folder:
        for number, file in enumerate(files):
            Path(folder, str(number)).write_bytes(file.text.encode())
        Path(folder, "commands").write_text("\n".join(_commands(files)) + "\n")
        Path(folder, IMAGE).write_bytes(bytes(_BYTES))
        Path(folder, "config").write_text(_CONFIG)
        options = f"hash_seed={uuid},root_owner=0:0,nodiscard,lazy_itable_init=0"
        _run(
            ["mke2fs", "-q", "-T", "evidence", "-N", str(_INODES), "-U", str(uuid), "-E", options, IMAGE],
            folder,
            formatted,
        )
        _run(["debugfs", "-w", "-f", "commands", IMAGE], folder, formatted)
        return Path(folder, IMAGE).read_bytes()


def _commands(files: Sequence[File]) -> Iterator[str]:
    yield from (f"mkdir {each}" for each in sorted({up for f in files for up in PurePosixPath(f.path).parents[:-1]}))
    for number, file in enumerate(files):
        yield f"write {number} {file.path}"
        yield f"set_inode_field {file.path} mode {'0100755' if file.text.startswith('#!') else '0100644'}"
        times = {"crtime": file.created, "mtime": file.modified, "atime": file.modified, "ctime": file.changed}
        yield from (f"set_inode_field {file.path} {name} @{time}" for name, time in times.items())
    # Last, so that no other file takes their inodes or blocks.
    for file in files:
        if file.is_deleted:
            yield f"set_current_time @{file.changed}"
            yield f"rm {file.path}"


def _run(command: list[str], folder: str, now: int) -> None:
    variables = {"PATH": PATH, "TZ": "UTC", "MKE2FS_CONFIG": "config", "E2FSPROGS_FAKE_TIME": str(now)}
    result = subprocess.run(
        command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    # debugfs exits with 0 although a command failed, and always prints its version.
    complaints = [line for line in result.stderr.splitlines() if not line.startswith("debugfs 1.")]
    if result.returncode or complaints:
        raise TracelakeError(f"{command[0]} could not build the disk image: {'; '.join(complaints[:3])}")

"""Reading a repository with git's plumbing, which runs no hook, filter or other program that the repository names."""

import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.core.types import as_text
from tracelake.environments.from_git.drops import Unfit
from tracelake.sandbox.final_state import CACHES
from tracelake.sandbox.jail.spec import MEBIBYTE
from tracelake.sandbox.jail.tree import Entry, Tree

_MAX_FILE_BYTES = 8 * MEBIBYTE
_MAX_TREE_BYTES = 256 * MEBIBYTE
_MAX_NAME_CHARS = 500
_LINK, _SUBMODULE, _EXECUTABLE = "120000", "160000", "100755"
# A partial clone would fetch what it lacks, by whatever command its settings name.
_VARIABLES = {"GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1", "GIT_LITERAL_PATHSPECS": "1", "LC_ALL": "C"}


@dataclass(frozen=True)
class Commit:
    id: str
    parents: tuple[str, ...]
    message: str

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0][:200]


@dataclass(frozen=True)
class Item:
    """A file of a commit, not yet read."""

    mode: str
    id: str
    size: int

    def fault(self, name: str) -> str | None:
        """Why a workspace cannot hold it."""
        parts = name.lower().split("/")
        if self.mode == _SUBMODULE:
            return "a submodule"
        if self.size > _MAX_FILE_BYTES:
            return f"over {_MAX_FILE_BYTES // MEBIBYTE} MiB"
        if not name.isprintable() or len(name) > _MAX_NAME_CHARS or {"", ".", "..", ".git"}.intersection(parts):
            return "an unusable name"
        return "a cache" if CACHES.intersection(parts) else None


Listing = dict[str, Item]


class History:
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise BadInput(f"{path}: no such folder; clone the repository first, and name the clone")
        self._path = path
        try:
            inside = self._git("rev-parse", "--show-prefix").strip()
        except Unfit as error:
            raise BadInput(f"{path}: {error.detail}") from None
        if inside:
            raise BadInput(f"{path}: is a folder inside a repository; name the repository's top folder")
        self.is_shallow = self._git("rev-parse", "--is-shallow-repository").strip() == b"true"

    def commits(self, revisions: str) -> list[Commit]:
        """Newest first, and none after one of its ancestors."""
        options = ["--date-order", "--encoding=UTF-8", "--format=%x00%H %P%n%B%x00", "--end-of-options"]
        try:
            if not self._git("rev-list", "--max-count=1", "--all"):
                raise BadInput(f"{self._path}: the repository has no commits")
            output = self._git("rev-list", *options, revisions, "--")
        except Unfit as error:
            raise BadInput(f"--commits {revisions}: {error.detail}") from None
        records = (each.decode(errors="replace").partition("\n") for each in output.split(b"\0")[1::2])
        found = [Commit(ids.split()[0], tuple(ids.split()[1:]), message.strip()) for ids, _, message in records]
        if not found:
            raise BadInput(f"--commits {revisions}: there is no commit in that range")
        return found

    def listing(self, commit: str) -> Listing:
        found = {}
        for line in self._git("ls-tree", "-r", "-l", "-z", commit).split(b"\0")[:-1]:
            facts, _, name = line.partition(b"\t")
            mode, _kind, object_id, size = facts.decode().split()
            found[os.fsdecode(name)] = Item(mode, object_id, int(size) if size.isdigit() else 0)
        return found

    def files(self, listing: Listing) -> Tree:
        """Without those that have a fault."""
        items = {name: item for name, item in listing.items() if not item.fault(name)}
        if sum(item.size for item in items.values()) > _MAX_TREE_BYTES:
            raise Unfit("too large", f"its files hold more than {_MAX_TREE_BYTES // MEBIBYTE} MiB")
        output = self._git("cat-file", "--batch", stdin="".join(f"{item.id}\n" for item in items.values()).encode())
        tree, position = {}, 0
        for name, item in items.items():
            start = output.index(b"\n", position) + 1
            if not output.startswith(f"{item.id} blob {item.size}\n".encode(), position):
                raise Unfit("unreadable", f"the repository lacks the content of {name}")
            content, position = output[start : start + item.size], start + item.size + 1
            mode = 0o755 if item.mode == _EXECUTABLE else 0o644
            tree[name] = Entry(content, 0o777, "link") if item.mode == _LINK else Entry(content, mode)
        return tree

    def patch(self, commit: Commit, names: Iterable[str]) -> bytes:
        options = ["-r", "-p", "-U3", "--binary", "--no-renames", "--no-ext-diff", "--no-textconv"]
        return self._git("diff-tree", *options, commit.parents[0], commit.id, "--", *names)

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        # GIT_DIR and its like would name another repository.
        kept = {name: value for name, value in os.environ.items() if name[:4] != "GIT_" or "CONFIG" in name}
        command = ["git", "-C", str(self._path), "-c", "core.fsmonitor=false", *arguments]
        done = subprocess.run(command, input=stdin, env=kept | _VARIABLES, capture_output=True)
        if done.returncode:
            raise Unfit("unreadable", str(as_text(done.stderr)).removeprefix("fatal: "))
        return done.stdout

"""What an agent changed in a jail. This is a stored format: see docs/events.md before changing it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Self

from tracelake.core.types import as_text, fingerprint
from tracelake.sandbox.jail.base import Jail, UnfitFiles
from tracelake.sandbox.jail.spec import MEBIBYTE
from tracelake.sandbox.jail.tree import Entry, Files, Tree, as_entry

_MAX_CHANGED_BYTES = 16 * MEBIBYTE
_MAX_NAME_CHARS = 1000
# Running the tests makes these. Dropping them also keeps planted bytecode from the verifier.
CACHES = frozenset({"__pycache__", ".pytest_cache"})
_RUNNER_MODULE = re.compile(r"(.*/)?(_?pytest|pluggy|unittest|(site|user)customize)(\.pyc?|/__(init|main)__\.pyc?)")


def listing(tree: Tree) -> dict[str, str]:
    """Each entry's digest. A folder's name ends in a slash."""
    return {_listed(name, entry): entry.digest for name, entry in tree.items() if CACHES.isdisjoint(name.split("/"))}


@dataclass(frozen=True)
class FinalState:
    digest: str
    """Of all the files, changed or not."""
    changed: tuple[str, ...] = ()
    """Names as the scope knows them."""
    removed: tuple[str, ...] = ()
    written: Tree = field(default_factory=dict)
    fault: str | None = None
    """Why the state cannot be verified. The agent caused that, so it scores 0."""

    @classmethod
    def of(cls, jail: Jail, start: Mapping[str, str]) -> Self:
        try:
            tree = jail.files()
        except UnfitFiles as error:
            return cls("", fault=str(error))
        now = listing(tree)
        names = sorted(name for name in start.keys() | now.keys() if start.get(name) != now.get(name))
        # A folder that came or went with its files is no change of its own.
        paths = map(PurePosixPath, {name[:_MAX_NAME_CHARS] for name in names})
        implied = {f"{parent}/" for path in paths for parent in path.parents}
        changed = [name for name in names if name not in implied or (name in start and name in now)]
        state = cls(fingerprint(now), tuple(str(as_text(name[:_MAX_NAME_CHARS])) for name in changed))
        written = {name.rstrip("/"): tree[name.rstrip("/")] for name in names if name in now}
        if any(len(name) > _MAX_NAME_CHARS or not name.isprintable() for name in names):
            return replace(state, fault=f"a name is not printable, or is over {_MAX_NAME_CHARS} characters long")
        if sum(len(entry.content) for entry in written.values()) > _MAX_CHANGED_BYTES:
            return replace(state, fault=f"the changed files hold more than {_MAX_CHANGED_BYTES // MEBIBYTE} MiB")
        return replace(state, removed=tuple(name.rstrip("/") for name in names if name not in now), written=written)

    def runner_stand_ins(self) -> list[str]:
        """New modules that Python could load in place of a test runner, or before it."""
        return [name for name in self.written if _RUNNER_MODULE.fullmatch(name)]

    def changes_from(self, start: Files) -> dict[str, tuple[bytes, bytes]]:
        def shown(entry: Entry) -> bytes:
            return entry.content if entry.kind == "file" else f"[{entry.kind}] ".encode() + entry.content

        names = sorted({*self.removed, *self.written})
        return {name: (shown(as_entry(start.get(name, b""))), shown(self.written.get(name, Entry()))) for name in names}

    def without(self, dropped: Callable[[str], bool]) -> Self:
        written = {name: entry for name, entry in self.written.items() if not dropped(name)}
        return replace(self, removed=tuple(name for name in self.removed if not dropped(name)), written=written)

    def apply(self, jail: Jail, owner: str | None = None) -> None:
        """Make a jail that holds the task's starting files hold this state. Raises UnfitFiles if it cannot."""
        if self.fault:
            raise UnfitFiles(self.fault)
        jail.remove(list(self.removed))
        if self.written:
            jail.put(self.written, owner=owner, just_written=True)

    def encode(self) -> bytes:
        """Contents stay raw, between lines that they cannot hold, so that masking finds secrets and breaks nothing."""
        entries = [[name, entry.kind, entry.mode] for name, entry in self.written.items()]
        header = json.dumps({"format": 1} | vars(self) | {"written": entries}).encode()
        return _boundary(self.digest).join([header, *(entry.content for entry in self.written.values())])

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        header = json.loads(encoded.partition(b"\n")[0])
        contents = zip(header["written"], encoded.split(_boundary(header["digest"]))[1:], strict=True)
        written = {name: Entry(content, mode, kind) for (name, kind, mode), content in contents}
        return cls(header["digest"], tuple(header["changed"]), tuple(header["removed"]), written, header["fault"])


def _listed(name: str, entry: Entry) -> str:
    return f"{name}/" if entry.kind == "folder" else name


def _boundary(digest: str) -> bytes:
    return f"\n--{digest}--\n".encode()

"""The folder that `env from-git` writes: one index, and files by their hash. It names no path, so it can be moved."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Literal

from tracelake.core.errors import LostBlob, TracelakeError
from tracelake.core.files import read_text, validated, write_durably
from tracelake.core.storage import Folder
from tracelake.core.types import Digest, Label, Settings, Split, Text
from tracelake.environments.from_git.drops import Drop
from tracelake.environments.from_git.fix import Fix
from tracelake.environments.from_git.options import TestSettings
from tracelake.environments.outcomes import Outcomes
from tracelake.sandbox.jail.tree import Entry, Tree, from_tar, to_tar
from tracelake.sandbox.registry import FROM_GIT_FILE
from tracelake.stream.blobs import Blobs


class Contents(Settings):
    """All that a task's jails and verdict depend on. A digest names a blob."""

    start: Digest
    hidden: Digest
    patch: Digest
    libraries: Digest
    due: Digest
    set_aside: tuple[Text, ...]
    settings: TestSettings


class Kept(Settings):
    commit: str
    split: Split = "train"
    prompt: Text
    fixed_tests: tuple[Text, ...]
    """The first of those that fail without the fix, for a reader."""
    left_out: dict[str, str]
    """Files of the parent that the workspace lacks, and why."""
    contents: Contents

    @property
    def id(self) -> str:
        return self.commit[:12]


class Index(Settings):
    format: Literal[1] = 1
    name: Label
    python: str
    """The jail's, when the tasks were made."""
    tasks: tuple[Kept, ...]
    dropped: tuple[Drop, ...]


class TaskStore:
    def __init__(self, path: Path) -> None:
        self.path, self._blobs = path, Blobs(Folder(path / "blobs"))

    def read_index(self) -> Index:
        return validated(Index, read_text(self.path / FROM_GIT_FILE), self.path / FROM_GIT_FILE)

    def write_index(self, index: Index) -> None:
        write_durably(self.path / FROM_GIT_FILE, index.model_dump_json(indent=1).encode())

    def put(self, fix: Fix, due: Outcomes, set_aside: tuple[str, ...]) -> Contents:
        return Contents(
            start=self._put_tree(fix.start),
            hidden=self._put_tree(fix.hidden),
            patch=self._blobs.put(fix.patch),
            libraries=self._blobs.put(to_tar(fix.libraries, "/")),
            due=self._blobs.put(json.dumps({"passed": sorted(due.passed), "patched": sorted(due.patched)}).encode()),
            set_aside=set_aside,
            settings=fix.settings,
        )

    def fix(self, contents: Contents) -> Fix:
        start, hidden = _tree(self, contents.start), _tree(self, contents.hidden)
        return Fix(start, hidden, self.get(contents.patch), _archive(self, contents.libraries), contents.settings)

    def due(self, contents: Contents) -> Outcomes:
        return Outcomes.model_validate_json(self.get(contents.due))

    def get(self, digest: str) -> bytes:
        try:
            return self._blobs.get(digest)
        except LostBlob as error:
            raise TracelakeError(f"{self.path}: {error}; copy the whole folder again") from None

    def _put_tree(self, tree: Tree) -> str:
        """File by file, since the commits of a repository share most of theirs."""
        files = {name: [self._blobs.put(entry.content), entry.mode, entry.kind] for name, entry in tree.items()}
        return self._blobs.put(json.dumps(files, sort_keys=True).encode())


@lru_cache(32)
def _tree(store: TaskStore, digest: str) -> Tree:
    files = json.loads(store.get(digest))
    return {name: Entry(store.get(content), mode, kind) for name, (content, mode, kind) in files.items()}


@lru_cache(4)
def _archive(store: TaskStore, digest: str) -> Tree:
    return from_tar(store.get(digest))

"""Checkpoint folders. Models load from the home, which with an object store holds only copies."""

import json
import os
import posixpath
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tracelake.core.files import make_folder
from tracelake.core.storage import Folder
from tracelake.stream.control_events import CHECKPOINT_PATH
from tracelake.stream.home import Home

ADAPTER_FILE = "adapter_config.json"
Wanted = Callable[[str], bool]
"""Says by its name whether a file is needed."""


def for_training(name: str) -> bool:
    return True


def for_sampling(name: str) -> bool:
    """All but the optimizer's and the critic's state."""
    return not name.endswith(".pt")


def for_prompting(name: str) -> bool:
    """The tokenizer and the settings, for one who leaves sampling to a server."""
    return for_sampling(name) and not name.endswith(".safetensors")


class CheckpointFiles:
    """Each `path` is relative to the home, as a published policy gives it."""

    def __init__(self, home: Home, copies: Path | None = None) -> None:
        """With an object store, `copies` is a folder for them other than the home."""
        self._remote = None if home.files.uri == str(home.path) else home.files
        self.root = copies if copies and self._remote else home.path

    def exists(self, path: str) -> bool:
        return (self.root / path).is_dir() or bool(self._remote and self._remote.within(path).sizes())

    def stored(self, folder: str) -> set[str]:
        """The paths in a run's folder of checkpoints that exist, by one listing."""
        names = {each.name for each in (self.root / folder).glob("*")}
        names |= {each.partition("/")[0] for each in self._remote.within(folder).sizes()} if self._remote else set()
        return {f"{folder}/{name}" for name in names}

    def fetch(self, path: str, wanted: Wanted = for_training) -> Path:
        """Where it is on this machine, if it exists at all. An adapter brings its base along.

        A copy may hold only what an earlier caller wanted, so each file is looked for.
        """
        folder = self.root / path
        if self._remote is None:
            return folder
        stored = self._remote.within(path)
        if missing := {name for name in stored.sizes() if wanted(name) and not self._has(f"{path}/{name}")}:
            make_folder(folder.parent)
            # Drafts lie outside the folder, since its hash covers every file in it.
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
                stored.copy_to(drafts := Folder(Path(scratch)), missing.__contains__)
                for name in drafts.sizes():
                    make_folder((folder / name).parent)
                    # Another process may have fetched it meanwhile.
                    with suppress(FileExistsError):
                        os.link(drafts.path / name, folder / name)
        with suppress(FileNotFoundError, ValueError, KeyError):
            base = json.loads((folder / ADAPTER_FILE).read_text())["base_model_name_or_path"]
            if re.match(CHECKPOINT_PATH, base := posixpath.normpath(f"{path}/{base}")) and base != path:
                self.fetch(base, wanted)
        return folder

    def _has(self, file: str) -> bool:
        return (self.root / file).exists()

    def keep(self, path: str) -> None:
        """Call before any event names it."""
        if self._remote:
            Folder(self.root / path).copy_to(self._remote.within(path))

    def remove(self, path: str) -> None:
        for storage in filter(None, (Folder(self.root), self._remote)):
            storage.within(path).clear()

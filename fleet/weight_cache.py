"""The checkpoints that one worker has fetched from the bucket. It keeps only those that it plays with."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracelake.core.files import locked, make_folder
from tracelake.policy.checkpoint_files import CheckpointFiles
from tracelake.policy.checkpoints import base_of
from tracelake.stream.home import Home


class WeightCache(CheckpointFiles):
    """A machine's workers share a file by hard links, so it goes when the last of them drops it."""

    def __init__(self, home: Home, folder: Path) -> None:
        super().__init__(home, folder)
        self._folder = folder

    def keep_only(self, folders: Iterable[Path]) -> None:
        """And the models that they adapt. Call only while nothing is being fetched."""
        needed = {Path(each).resolve() for folder in folders for each in (folder, base_of(folder))}
        for folder in set(self._folder.glob("runs/*/checkpoints/*")) - needed:
            shutil.rmtree(folder)

    def _has(self, file: str) -> bool:
        if not super()._has(file):
            for theirs in self._folder.parent.glob(f"*/{file}"):
                with suppress(OSError):
                    make_folder((self.root / file).parent)
                    os.link(theirs, self.root / file)
        return super()._has(file)


@contextmanager
def weight_cache(home: Home, worker: str) -> Iterator[WeightCache]:
    """It also removes what killed workers have left."""
    make_folder(caches := (home.path / "weights").resolve())
    with locked(lock := caches / f"{worker}.lock", wait=True):
        make_folder(caches / worker)
        for folder in [each for each in caches.iterdir() if each.is_dir()]:
            with locked(other := folder.with_suffix(".lock"), wait=False) as is_dead:
                if is_dead:
                    shutil.rmtree(folder, ignore_errors=True)
                    other.unlink(missing_ok=True)
        try:
            yield WeightCache(home, caches / worker)
        finally:
            shutil.rmtree(caches / worker, ignore_errors=True)
            lock.unlink(missing_ok=True)

"""Where tables, blobs and checkpoints lie: a folder, or a prefix on an S3-compatible store."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from tracelake.core.files import draft_of, sync
from tracelake.core.leases import FileLocks, Leases
from tracelake.core.outages import Outages, Result


class Storage(ABC):
    """Files by relative name, with `/` between the parts."""

    uri: str

    @abstractmethod
    def within(self, name: str) -> "Storage": ...

    @abstractmethod
    def reading(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Raises FileNotFoundError only if the file is known not to exist."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """The file appears whole and durable when the block ends."""

    @abstractmethod
    def stamp(self, name: str) -> object | None:
        """Something that differs if the file was written again, or None if there is no such file."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Of every file, at any depth."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """It need not exist."""

    def outlast(self, work: Callable[[], Result]) -> Result:
        """Where outages are waited out, repeat work that fails with StorageFailed. All but streams do so themselves."""
        return work()

    @property
    def waits(self) -> bool:
        """Whether `outlast` may repeat anything."""
        return False

    def read(self, name: str, limit: int | None = None) -> bytes:
        def read_whole() -> bytes:
            with self.reading(name) as file:
                return file.read(limit) if limit else file.read()

        return self.outlast(read_whole)

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)

    def clear(self) -> None:
        for name in self.sizes():
            self.remove(name)

    def copy_to(self, target: "Storage", wanted: Callable[[str], bool] = bool) -> None:
        def copy_file(name: str) -> None:
            with self.reading(name) as source, target.writing(name) as copy:
                shutil.copyfileobj(source, copy, 2**23)

        for name in filter(wanted, self.sizes()):
            (target if target.waits else self).outlast(partial(copy_file, name))

    def check(self) -> None:  # noqa: B027
        """Raises if it cannot be used."""

    def sync(self) -> None:  # noqa: B027
        """Make durable what others have written here. Delta does not sync its commits."""

    @abstractmethod
    def leases(self, seconds: float) -> Leases:
        """Among all who share this storage. A holder that is silent for `seconds` may lose its lease."""

    def delta_options(self) -> dict[str, str]:
        return {}


class Folder(Storage):
    def __init__(self, path: Path) -> None:
        self.path, self.uri = path, str(path)

    def within(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def reading(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        with draft_of(self.path / name) as file:
            yield file

    def stamp(self, name: str) -> object | None:
        with suppress(FileNotFoundError):
            found = (self.path / name).stat()
            return found.st_ino, found.st_mtime_ns, found.st_size
        return None

    def sizes(self) -> dict[str, int]:
        found = {}
        for folder, _, names in os.walk(self.path):
            for name in names:
                with suppress(FileNotFoundError):
                    file = Path(folder, name)
                    found[file.relative_to(self.path).as_posix()] = file.stat().st_size
        return found

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def leases(self, seconds: float) -> Leases:
        return FileLocks(self.path)

    def sync(self) -> None:
        for path in (*self.path.rglob("*"), self.path, self.path.parent):
            with suppress(FileNotFoundError):
                sync(path)

    def clear(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def storage_at(place: str, base: Path, outages: Outages | None = None) -> Storage:
    """`place` is an s3:// URI, or a path that may start at `base`."""
    if not place.startswith("s3://"):
        return Folder(base / place)
    from tracelake.core.bucket import Bucket

    return Bucket(place, outages)

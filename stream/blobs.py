"""Content too large for an event, stored once under its SHA-256."""

import hashlib
import os
import zlib
from contextlib import suppress

from tracelake.core.errors import LostBlob
from tracelake.core.storage import Storage


class Blobs:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def put(self, content: bytes) -> str:
        """Store `content` durably, so that an event may name it."""
        digest = hashlib.sha256(content).hexdigest()
        if not self.storage.stamp(_name(digest)):
            self.storage.write(_name(digest), zlib.compress(content, 1, wbits=31))
        return digest

    def get(self, digest: str) -> bytes:
        try:
            content = zlib.decompress(self.storage.read(_name(digest)), wbits=31)
        except FileNotFoundError:
            raise _lost(digest, "is missing") from None
        except zlib.error:
            raise _lost(digest, "is damaged") from None
        if hashlib.sha256(content).hexdigest() != digest:
            raise _lost(digest, "does not match its hash")
        return content

    def is_intact(self, digest: str) -> bool:
        with suppress(LostBlob):
            self.get(digest)
            return True
        return False

    def size(self, digest: str) -> int:
        """Of its content, which a gzip file ends with. 0 if it is missing."""

        def read_end() -> int:
            with suppress(FileNotFoundError), self.storage.reading(_name(digest)) as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 4))
                return int.from_bytes(file.read(4), "little")
            return 0

        return self.storage.outlast(read_end)

    def remove(self, digest: str) -> None:
        self.storage.remove(_name(digest))


class MemoryBlobs(Blobs):
    """For an episode that stays out of the log. It has only `put` and `get`."""

    def __init__(self) -> None:
        self._contents: dict[str, bytes] = {}

    def put(self, content: bytes) -> str:
        self._contents[digest := hashlib.sha256(content).hexdigest()] = content
        return digest

    def get(self, digest: str) -> bytes:
        return self._contents[digest]


def _name(digest: str) -> str:
    return f"{digest[:2]}/{digest}.gz"


def _lost(digest: str, how: str) -> LostBlob:
    error = LostBlob(f"blob {digest} {how}")
    error.digest = digest
    return error

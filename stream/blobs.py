"""Content too large for an event, stored once under its SHA-256."""

import hashlib
import zlib
from pathlib import Path

from tracelake.stream.errors import MalformedEvent
from tracelake.stream.files import write_durably


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, content: bytes) -> str:
        """Store `content` durably, so that an event may name it."""
        digest = hashlib.sha256(content).hexdigest()
        if not (path := self._path(digest)).exists():
            write_durably(path, zlib.compress(content, 1, wbits=31))
        return digest

    def get(self, digest: str) -> bytes:
        try:
            content = zlib.decompress(self._path(digest).read_bytes(), wbits=31)
        except FileNotFoundError:
            raise MalformedEvent(f"blob {digest} is missing") from None
        except zlib.error:
            raise MalformedEvent(f"blob {digest} is damaged") from None
        if hashlib.sha256(content).hexdigest() != digest:
            raise MalformedEvent(f"blob {digest} does not match its hash")
        return content

    def _path(self, digest: str) -> Path:
        return self._folder / f"{digest[:2]}/{digest}.gz"

"""Bytes that can be read only once, as those of a pipe or a compressed file."""

import io
from typing import Any, BinaryIO, cast

import pyarrow as pa

from tracelake.ingest.formats.shapes import Malformed
from tracelake.ingest.json_stream import MAX_RECORD_BYTES

MAX_EXPANSION = 2000
CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_BUFFER_BYTES = 2**16


class Counted(io.RawIOBase):
    """It gives `head` first, which was read from the source already."""

    def __init__(self, source: Any, head: bytes = b"", compressed: "Counted | None" = None) -> None:
        self._source, self._head, self._compressed, self.count = source, io.BytesIO(head), compressed, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        more = self._head.read(len(buffer)) or self._source.read(len(buffer))
        buffer[: len(more)] = more
        self.count += len(more)
        if self._compressed:
            check_expansion(self.count, self._compressed.count)
        return len(more)

    def buffered(self) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(self, _BUFFER_BYTES))


def expanded(source: BinaryIO, head: bytes, codec: str) -> BinaryIO:
    compressed = Counted(source, head)
    return Counted(pa.CompressedInputStream(compressed, codec), compressed=compressed).buffered()


def check_expansion(size: int, compressed_size: int) -> None:
    if size > max(MAX_RECORD_BYTES, MAX_EXPANSION * compressed_size):
        raise Malformed(f"it would expand more than the limit of {MAX_EXPANSION} times")

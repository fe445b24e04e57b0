"""Cutting files into records, each with its place. Which format a record has is decided later."""

import copy
import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from tracelake.core.errors import BadInput
from tracelake.ingest.byte_streams import CODECS, Counted, check_expansion, expanded
from tracelake.ingest.dialects.envelopes import is_message
from tracelake.ingest.formats import parquet_rows, sessions
from tracelake.ingest.formats.inspect_log import with_sample
from tracelake.ingest.formats.shapes import Malformed, dig
from tracelake.ingest.json_stream import MAX_RECORD_BYTES, Cursor, TooLong, parse

Found = tuple[str, Any]
"""A place, and the record there or the Malformed that says why there is none."""
SUFFIXES = ".json", ".jsonl", ".ndjson", ".traj", ".eval", ".parquet"
STDIN = Path("-")
_COMPRESSED = ".gz", ".zst", ".zstd"
_ZIP, _PARQUET = b"PK\x03\x04", b"PAR1"
_BLANK = b" \t\r\n\xef\xbb\xbf"
_ZIP_ZSTD = 93
_SAMPLE = re.compile(r"samples/.*_epoch_\d+(\.json|/sample\.json)", re.DOTALL)
_GLANCE_BYTES = 2**24


def trace_files(paths: Sequence[Path], passed_over: Callable[[Path], None]) -> Iterator[tuple[Path, bool]]:
    """Each with whether it was named itself. In a folder, hidden names and other suffixes are passed over."""
    for path in paths:
        if path != STDIN and not (path.is_dir() or path.is_file() or path.is_fifo()):
            raise BadInput(f"{path}: {'not a file or a folder' if path.exists() else 'no such file or folder'}")
    for path in paths:
        if path == STDIN or not path.is_dir():
            yield path, True
            continue
        for folder, inner, names in os.walk(path, onerror=_unreadable):
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
                if _suffix(file) in (*SUFFIXES, *_COMPRESSED) and file.is_file():
                    yield file, False
                else:
                    passed_over(file)


def records_in(path: Path) -> Iterator[Found]:
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as source:
            file, start = source, source.read(4)
            if codec := next((name for mark, name in CODECS.items() if start.startswith(mark)), None):
                file = expanded(source, start, codec)
                start = file.read(4)
            if start in (_ZIP, _PARQUET):
                yield from (_archive_records if start == _ZIP else parquet_rows.rows_in)(*_seekable(file, start))
            elif start.startswith((b"\xff\xfe", b"\xfe\xff")):
                yield "", Malformed("UTF-16 text; save the file as UTF-8")
            else:
                yield from _text_records(file, start, _suffix(path))
    except Malformed as error:
        yield "", error
    except (OSError, pa.ArrowException) as error:
        yield "", Malformed(getattr(error, "strerror", None) or f"damaged: {error}")


def _suffix(path: Path) -> str:
    """Of a compressed file, that of its content, if its name gives one."""
    suffix = path.suffix.lower()
    return (Path(path.stem).suffix.lower() or suffix) if suffix in _COMPRESSED else suffix


def _unreadable(error: OSError) -> None:
    raise BadInput(f"{error.filename}: {error.strerror}")


def _seekable(file: BinaryIO, start: bytes) -> tuple[BinaryIO, int]:
    """With its size. An archive and a Parquet file are read from their end."""
    if not file.seekable():
        if len(content := start + file.read(MAX_RECORD_BYTES)) > MAX_RECORD_BYTES:
            raise TooLong
        file = io.BytesIO(content)
    return file, file.seek(0, os.SEEK_END)


def _text_records(file: BinaryIO, start: bytes, suffix: str) -> Iterator[Found]:
    head, lines = bytearray(), list[bytes]()
    file = Counted(file, start).buffered()
    while len(lines) < 3 and len(head) < 3 * _GLANCE_BYTES and (line := file.readline(_GLANCE_BYTES)):
        head += line
        lines += filter(None, [line.strip(_BLANK)])
    whole = Counted(file, bytes(head))
    read = _line_records if _has_lines(lines or [b""], suffix) else _document_records
    return sessions.gathered(read(whole.buffered()), lambda: whole.count)


def _has_lines(first_lines: list[bytes], suffix: str) -> bool:
    """Files of JSON lines are often named .json, and the reverse happens too."""
    if suffix in (".jsonl", ".ndjson"):
        return first_lines[0] not in (b"{", b"[")
    return first_lines[0].startswith(b"{") and sum(each[:1] + each[-1:] == b"{}" for each in first_lines) >= 2


def _line_records(file: BinaryIO) -> Iterator[Found]:
    read_line = partial(file.readline, MAX_RECORD_BYTES + 1)
    for number, line in enumerate(iter(read_line, b""), 1):
        try:
            if len(line) > MAX_RECORD_BYTES:
                while line and not line.endswith(b"\n"):
                    line = file.readline(_GLANCE_BYTES)
                raise TooLong
            if line.strip(_BLANK):
                yield from ((f"line {number}", each) for each in _split(parse(line)))
        except Malformed as error:
            yield f"line {number}", error


def _split(value: Any) -> Sequence[Any]:
    if isinstance(value, list) and value and not is_message(value[0]):
        return value
    if isinstance(samples := dig(value, "samples"), list) and "eval" in value:
        return [with_sample(value["eval"], each) for each in samples]
    if isinstance(simulations := dig(value, "simulations"), list) and "tasks" in value:
        return simulations
    return [value]


def _document_records(file: BinaryIO) -> Iterator[Found]:
    cursor = Cursor(io.TextIOWrapper(file, "utf-8-sig", "surrogateescape"))
    try:
        while first := cursor.peek():
            if first not in "[{":
                raise Malformed("not a JSON object or list")
            for place, record in _list_records(cursor) if first == "[" else _object_records(cursor):
                yield place, Malformed("not UTF-8 text") if cursor.is_garbled else record
                cursor.is_garbled = False
    except Malformed as error:
        yield f"line {cursor.line}", Malformed(f"{error}; the rest of the file was not read")


def _list_records(cursor: Cursor) -> Iterator[Found]:
    """A list of messages is one record, and any other list holds many."""
    messages: list[Any] = []
    began = cursor.chars
    for number, _ in enumerate(cursor.items(), 1):
        place, item = f"record {number} (line {cursor.line})", cursor.value()
        if messages or (number == 1 and is_message(item)):
            messages.append(item)
            if cursor.chars - began > MAX_RECORD_BYTES:
                raise TooLong
        else:
            yield from ((place, each) for each in _split(item))
    if messages:
        yield "", messages


def _object_records(cursor: Cursor) -> Iterator[Found]:
    """An Inspect log holds many records, and any other object is one."""
    members: dict[str, Any] = {}
    began, place, is_log = cursor.chars, f"line {cursor.line}" if cursor.chars else "", False
    for _ in cursor.items():
        if (key := cursor.key()) == "samples" and "eval" in members and cursor.peek() == "[":
            is_log = True
            for number, _ in enumerate(cursor.items(), 1):
                yield f"sample {number} (line {cursor.line})", with_sample(members["eval"], cursor.value())
            began = cursor.chars
        else:
            members[key] = cursor.value()
            if cursor.chars - began > MAX_RECORD_BYTES:
                raise TooLong
    if not is_log:
        yield from ((place, each) for each in _split(members))


def _archive_records(file: BinaryIO, size: int) -> Iterator[Found]:
    """Inspect's .eval. A sample that was written again stands twice in it, and the later one counts."""
    try:
        with ZipFile(file) as archive:
            members = {each.filename: each for each in archive.infolist()}
            check_expansion(sum(each.file_size for each in members.values()), size)
            if not (header := members.get("header.json") or members.get("_journal/start.json")):
                raise Malformed("a ZIP file with no header.json is no Inspect log")
            spec = dig(_member(archive, header), "eval")
            for name in filter(_SAMPLE.fullmatch, members):
                try:
                    if name.endswith("/sample.json"):
                        raise Malformed("a chunked sample, which is Inspect's internal form; import the original log")
                    yield name, with_sample(spec, _member(archive, members[name]))
                except Malformed as error:
                    yield name, error
    except (BadZipFile, ValueError, NotImplementedError) as error:
        yield "", error if isinstance(error, Malformed) else Malformed(f"not a whole ZIP file: {error}")


def _member(archive: ZipFile, entry: ZipInfo) -> Any:
    if entry.file_size > MAX_RECORD_BYTES:
        raise TooLong
    if entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED, _ZIP_ZSTD):
        raise Malformed(f"ZIP method {entry.compress_type} is not one that Inspect writes")
    try:
        with _zstd_member(archive, entry) if entry.compress_type == _ZIP_ZSTD else archive.open(entry) as member:
            content = member.read(entry.file_size)
    except (BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
        raise Malformed(f"damaged: {error}") from None
    if zlib.crc32(content) != entry.CRC:
        raise Malformed("damaged: its checksum is wrong")
    return parse(content)


def _zstd_member(archive: ZipFile, entry: ZipInfo) -> Any:
    """Python reads zstd members only from 3.14 on, so it hands over the bytes as they are, and Arrow expands them."""
    raw = copy.copy(entry)
    raw.compress_type, raw.file_size = ZIP_STORED, entry.compress_size
    del raw.CRC
    return pa.CompressedInputStream(archive.open(raw), "zstd")

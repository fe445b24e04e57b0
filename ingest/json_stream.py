"""Reading JSON a value at a time, so that a file of any size needs only the memory of its largest record."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from tracelake.core.masking import MAX_NESTING
from tracelake.ingest.formats.shapes import Malformed

MAX_RECORD_BYTES = 256 * 2**20
MAX_VALUES = 20_000_000
"""Of brackets and commas in a record. Each can cost a hundred times its byte in memory."""
_CHUNK, _LONGEST_TOKEN = 2**20, 64
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODER = json.JSONDecoder()


class TooLong(Malformed):
    def __init__(self) -> None:
        super().__init__(f"a record is larger than the limit of {MAX_RECORD_BYTES // 2**20} MiB")


def parse(content: bytes) -> Any:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Malformed("not UTF-8 text") from None
    _check_size(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _fault(error) from None


class Cursor:
    """Open the file with errors="surrogateescape", so that a bad byte is blamed on the value that holds it."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._ended = file, "", 0, False
        self.line = 1
        self.is_garbled = False
        """Set when a value held bytes that are not UTF-8. The caller clears it."""
        self.chars = 0
        """In the values read so far."""

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            self._fill()

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if self._ended or end + _LONGEST_TOKEN < len(self._text):
                    break
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN >= len(self._text)
                if self._ended or not is_cut:
                    self._move(error.pos)
                    raise Malformed(f"not JSON: {error.msg.removesuffix(' at')}") from None
            except (ValueError, RecursionError) as error:
                raise _fault(error) from None
            self._fill()
        self.is_garbled |= bool(_UNDECODED.search(self._text, self._at, end))
        self.chars += end - self._at
        self._move(end)
        return value

    def items(self) -> Iterator[None]:
        """Step through a list or an object. The caller reads each item."""
        closing = "]" if self.take("[{") == "[" else "}"
        more = self.peek() != closing or not self.take(closing)
        while more:
            self.peek()
            yield
            more = self.take(f",{closing}") == ","

    def key(self) -> str:
        if self.peek() != '"':
            raise Malformed("not JSON: expected a key in double quotes")
        key: str = self.value()
        self.take(":")
        return key

    def take(self, allowed: str) -> str:
        if not (found := self.peek()) or found not in allowed:
            raise Malformed(f"not JSON: expected {' or '.join(allowed)}" + ("" if found else ", but the file ends"))
        self._at += 1
        return found

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        if (held := len(self._text) - self._at) > MAX_RECORD_BYTES:
            raise TooLong
        more = self._file.read(max(_CHUNK, min(held, MAX_RECORD_BYTES - held + _CHUNK)))
        self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more
        _check_size(self._text)


def _check_size(text: str) -> None:
    if len(text) > MAX_VALUES and sum(map(text.count, "[{,")) > MAX_VALUES:
        raise Malformed(f"a record has more than the limit of {MAX_VALUES:,} brackets and commas")


def _fault(error: Exception) -> Malformed:
    if isinstance(error, RecursionError):
        return Malformed(f"nested more than {MAX_NESTING} deep")
    if isinstance(error, json.JSONDecodeError):
        return Malformed(f"not JSON: {error.msg.removesuffix(' at')}, at character {error.pos + 1}")
    return Malformed("not JSON that can be read: a number is too long")

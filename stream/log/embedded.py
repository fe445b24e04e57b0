"""The default log: one SQLite file, which the processes of one machine share."""

import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from tracelake.core.errors import LogGap, LogUnavailable
from tracelake.core.files import locked, make_folder
from tracelake.stream.log.base import MAX_BATCH_BYTES, Batch, Inbox, Log, Offsets, Record

# AUTOINCREMENT never uses a number twice, so a removed record leaves a hole that can be seen.
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY AUTOINCREMENT, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS identity (name TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS trimmed (first INTEGER NOT NULL);
"""
# Such a file has had its freed space zeroed from the start, or from its last rewrite.
_MARK_CLEAN = "PRAGMA user_version = 1"
_POLL_SECONDS, _BUSY_SECONDS = 0.01, 60
_ROWS_AT_ONCE = 512
_TRIMMED_AT_ONCE = 20_000
# Writers wait while the file is rewritten.
_MAX_REWRITTEN_BYTES = 256 * 2**20


class EmbeddedLog(Log):
    """One partition. A record that was removed from the file reads as an empty one."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self._path, self._lock = path, threading.Lock()
        if read_only:
            # With no write-ahead log nobody is writing, and SQLite would want to make one.
            mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
            with self._guarded():
                self._database = sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, check_same_thread=False)
        else:
            self._open_for_writing(path)
        with self._guarded():
            self.name = "embedded-" + self._database.execute("SELECT name FROM identity").fetchall()[0][0]

    def _open_for_writing(self, path: Path) -> None:
        make_folder(path.parent)
        # SQLite's busy timeout does not cover the switch to WAL, so first openers take turns.
        with locked(path.with_suffix(".lock"), wait=True), self._guarded():
            self._database = sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)
            self._database.executescript(_SCHEMA + "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;")
            if not self._database.execute("SELECT 1 FROM identity").fetchall():
                with self._database:
                    self._database.execute("INSERT INTO identity VALUES (?)", [secrets.token_hex(8)])
                self._database.execute(_MARK_CLEAN)

    def append(self, records: Sequence[tuple[str, bytes]]) -> None:
        # SQLite would go on writing to a file that has been deleted.
        if not self._path.exists():
            raise LogUnavailable(f"{self._path} is gone")
        with self._guarded(), self._database:
            # One statement for many, since each gives up the interpreter's lock and must wait to get it back.
            for first in range(0, len(records), _ROWS_AT_ONCE):
                values = [value for _, value in records[first : first + _ROWS_AT_ONCE]]
                self._database.execute(f"INSERT INTO records (value) VALUES {','.join(['(?)'] * len(values))}", values)

    def bounds(self) -> dict[int, range]:
        with self._guarded():
            return {0: self._held()}

    def read(self, start: Offsets, limit: int) -> Batch:
        first, size = start[0], 0
        values: dict[int, bytes] = {}
        with self._guarded(), self._database:
            # In one transaction, so that a trim cannot make records look as if someone had removed them.
            self._database.execute("BEGIN")
            if not (held := self._held()).start <= first <= held.stop:
                raise LogGap(f"{self._path} holds records {held.start} to {held.stop}, but {first} is needed next")
            stop = min(held.stop, first + limit)
            query = "SELECT number - 1, CAST(value AS BLOB) FROM records WHERE number > ? AND number <= ?"
            with closing(self._database.execute(query + " ORDER BY number", [first, stop])) as rows:
                for offset, value in rows:
                    values[offset] = value
                    if (size := size + len(value)) > MAX_BATCH_BYTES:
                        stop = offset + 1
                        break
        return Batch([Record(0, offset, values.get(offset, b"")) for offset in range(first, stop)], {0: stop})

    def size(self) -> int:
        return sum(file.stat().st_size for file in self._path.parent.glob(f"{self._path.name}*"))

    def trim(self, before: int) -> None:
        while (first := self.bounds()[0].start) < before:
            first = min(before, first + _TRIMMED_AT_ONCE)
            with self._guarded(), self._database:
                self._database.execute("DELETE FROM records WHERE number <= ?", [first])
                self._database.execute("DELETE FROM trimmed WHERE first < ?", [first])
                self._database.execute("INSERT INTO trimmed VALUES (?)", [first])
        with self._guarded():
            [(pages, free, size)] = self._database.execute(
                "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
            )
        # Otherwise new records fill the free pages soon enough.
        if free > pages / 2 and (pages - free) * size < _MAX_REWRITTEN_BYTES:
            with self._guarded():
                # Writers would wait behind it for as long as any reader stays, so the file may shrink only later.
                self._database.executescript(f"VACUUM; {_MARK_CLEAN}; PRAGMA busy_timeout = 200")
                try:
                    self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                finally:
                    self._database.execute(f"PRAGMA busy_timeout = {1000 * _BUSY_SECONDS}")

    def at(self, offsets: Sequence[int]) -> list[Record]:
        query = (
            f"SELECT 0, number - 1, CAST(value AS BLOB) FROM records WHERE number IN ({','.join('?' * len(offsets))})"
        )
        with self._guarded():
            return [Record(*row) for row in self._database.execute(query, [each + 1 for each in offsets])]

    def overwrite(self, records: Sequence[Record]) -> None:
        with self._guarded(), self._database:
            changes = [(each.value, each.offset + 1) for each in records]
            self._database.executemany("UPDATE records SET value = ? WHERE number = ?", changes)

    def rewrite(self) -> None:
        with self._guarded():
            self._database.executescript(f"VACUUM; {_MARK_CLEAN}")
        self.scrub()

    def scrub(self) -> None:
        """Leave no trace of old content in the file's free pages or its write-ahead log."""
        with self._guarded():
            if not self._database.execute("PRAGMA user_version").fetchall()[0][0]:
                self._database.executescript(f"VACUUM; {_MARK_CLEAN}")
            [(busy, _, _)] = self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if busy:
            raise LogUnavailable(f"{self._path}: another program keeps a transaction open")

    def inbox(self, member: str, lease_seconds: float) -> Inbox:
        return _LogInbox(self, member)

    def deliver(self, orders: Sequence[tuple[str, bytes]]) -> None:
        """The workers of one machine read them in the log itself."""

    def close(self) -> None:
        self._database.close()

    def _held(self) -> range:
        query = "SELECT (SELECT max(first) FROM trimmed), (SELECT max(seq) FROM sqlite_sequence)"
        [(first, end)] = self._database.execute(query)
        return range(first or 0, end or 0)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise LogUnavailable(f"{self._path}: {error}") from error


class _LogInbox(Inbox):
    def __init__(self, log: EmbeddedLog, member: str) -> None:
        self._log, self._member = log, member
        self._mark = f'"lane":"{member}"'.encode()
        self._reached: Offsets = log.ends()

    def lane(self) -> str:
        return self._member

    def take(self, seconds: float) -> list[bytes]:
        deadline, found = time.monotonic() + seconds, []
        while True:
            for batch in self._log.scan(self._reached):
                found += [record.value for record in batch.records if self._mark in record.value]
                self._reached = batch.next_offsets
            if found or time.monotonic() >= deadline:
                return found
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        pass

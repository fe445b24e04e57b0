"""The default log: one SQLite file, which the processes of one machine share."""

import fcntl
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tracelake.stream.errors import LogGap, LogUnavailable
from tracelake.stream.files import make_folder
from tracelake.stream.log import MAX_BATCH_BYTES, Batch, Inbox, Log, Offsets, Record

# AUTOINCREMENT never uses a number twice, so a removed record leaves a hole that can be seen.
_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY AUTOINCREMENT, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS identity (name TEXT NOT NULL);
"""
_POLL_SECONDS = 0.01


class EmbeddedLog(Log):
    """One partition. A record that was removed from the file reads as an empty one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        make_folder(path.parent)
        # SQLite's busy timeout does not cover the switch to WAL, so first openers take turns.
        with path.with_suffix(".lock").open("w") as turn, self._guarded():
            fcntl.flock(turn, fcntl.LOCK_EX)
            self._database = sqlite3.connect(path, timeout=60, check_same_thread=False)
            self._database.executescript(_SCHEMA + "PRAGMA synchronous = FULL;")
            if not self._database.execute("SELECT 1 FROM identity").fetchall():
                with self._database:
                    self._database.execute("INSERT INTO identity VALUES (?)", [secrets.token_hex(8)])
            self.name = "embedded-" + self._database.execute("SELECT name FROM identity").fetchall()[0][0]

    def append(self, records: Sequence[tuple[str, bytes]]) -> None:
        with self._guarded(), self._database:
            self._database.executemany("INSERT INTO records (value) VALUES (?)", [each[1:] for each in records])

    def bounds(self) -> dict[int, range]:
        with self._guarded():
            [(end,)] = self._database.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")
        return {0: range(end)}

    def read(self, start: Offsets, limit: int) -> Batch:
        first, end = start[0], self.bounds()[0].stop
        if first > end:
            raise LogGap(f"{self._path} ends at record {end}, but {first} were read from it before")
        stop = min(end, first + limit)
        values: dict[int, bytes] = {}
        size = 0
        with self._guarded():
            query = "SELECT number - 1, CAST(value AS BLOB) FROM records WHERE number > ? AND number <= ?"
            rows = self._database.execute(query + " ORDER BY number", [first, stop])
            for offset, value in rows:
                values[offset] = value
                if (size := size + len(value)) > MAX_BATCH_BYTES:
                    stop = offset + 1
                    break
            rows.close()
        return Batch([Record(0, offset, values.get(offset, b"")) for offset in range(first, stop)], {0: stop})

    def inbox(self, member: str, lease_seconds: float) -> Inbox:
        return _LogInbox(self, member)

    def deliver(self, orders: Sequence[tuple[str, bytes]]) -> None:
        """The workers of one machine read them in the log itself."""

    def close(self) -> None:
        self._database.close()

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

"""What a home has imported already. It is kept on disk, so that an import's memory does not grow with the home."""

import sqlite3
from typing import NamedTuple

from tracelake.lakehouse.lake import Lake
from tracelake.stream.episode_events import FOREIGN_SOURCES, SpanReceived


class Known(NamedTuple):
    episode_id: str
    dataset: str | None
    split: str | None
    is_foreign: bool = True
    """Otherwise it was played here, and its split follows its task."""


class Ledger:
    def __init__(self, lake: Lake) -> None:
        self._lake, self._has_spans = lake, False
        self._database = sqlite3.connect("")
        self._database.executescript(
            """CREATE TABLE episodes (key TEXT PRIMARY KEY, episode_id, dataset, split, is_foreign, steps)
                   WITHOUT ROWID;
               CREATE TABLE counts (key TEXT PRIMARY KEY, count) WITHOUT ROWID;"""
        )
        query = f"""SELECT unnest([source_hash, episode_id]) AS key, episode_id, dataset, split,
                        source IN {FOREIGN_SOURCES}, steps FROM episodes"""
        self._load("INSERT OR IGNORE INTO episodes VALUES (?, ?, ?, ?, ?, ?)", query)

    def close(self) -> None:
        self._database.close()

    def find(self, key: str) -> Known | None:
        found = self._database.execute(
            "SELECT episode_id, dataset, split, is_foreign FROM episodes WHERE key = ?", [key]
        ).fetchone()
        return Known(*found) if found else None

    def add(self, key: str, known: Known) -> None:
        self._database.execute(
            "INSERT OR REPLACE INTO episodes VALUES (?, ?, ?, ?, ?, ?)", [key, *known, self.steps_before(key)]
        )

    def steps_before(self, key: str) -> int:
        """As many as the episode had when the import began."""
        return int(self._database.execute("SELECT total(steps) FROM episodes WHERE key = ?", [key]).fetchone()[0])

    def count(self, key: str) -> int:
        """How often it has been counted, this time included."""
        query = "INSERT INTO counts VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
        return int(self._database.execute(query, [key]).fetchall()[0][0])

    def is_new_span(self, stream_id: str) -> bool:
        if not self._has_spans:
            query = f"SELECT stream_id FROM events WHERE type = '{SpanReceived.type}'"
            self._load("INSERT OR IGNORE INTO counts VALUES (?, 1)", query)
            self._has_spans = True
        return self.count(stream_id) == 1

    def _load(self, insert: str, query: str) -> None:
        with self._lake.snapshot() as snapshot:
            self._database.executemany(insert, (tuple(row.values()) for row in snapshot.stream(query)))

"""Writing streams: events are chained as they are added, and many streams share one commit."""

import os
import secrets
import threading
import time

from tracelake.core.errors import BadInput
from tracelake.stream.blobs import Blobs
from tracelake.stream.episode_events import Payload
from tracelake.stream.event import Event, Versions, is_identifier
from tracelake.stream.keys import SigningKey
from tracelake.stream.log.base import Log
from tracelake.stream.payloads import write_payload

_SALTS_AT_ONCE = 64


def new_stream_id(kind: str) -> str:
    # Ids that grow with time let a search for recent streams skip old files.
    return f"{kind}-{time.time_ns() // 10**6:011x}{secrets.token_hex(6)}"


class Journal:
    """Threads may share it, each with streams of its own. Without a log it keeps nothing."""

    def __init__(self, log: Log | None, blobs: Blobs, key: SigningKey) -> None:
        self.blobs, self.key, self._log, self._lock = blobs, key, log, threading.Lock()
        self.committed = 0
        self._pending: list[tuple[str, bytes]] = []

    def new_stream(self, kind: str, run_id: str | None, versions: Versions | None = None) -> "Stream":
        if run_id is not None and not is_identifier(run_id):
            raise BadInput(f"{run_id!r} cannot be a run's id")
        return Stream(self, new_stream_id(kind), run_id, versions or Versions())

    def stream_named(self, stream_id: str) -> "Stream":
        return Stream(self, stream_id, None, Versions())

    def stream_after(self, last: Event) -> "Stream":
        """Take over a stream whose writer is gone."""
        return Stream(self, last.stream_id, last.run_id, last.versions, last)

    def hold(self, event: Event) -> int:
        """Returns what `committed` will be once the event is durable."""
        with self._lock:
            self._pending.append((event.stream_id, event.encode()))
            return self.committed + len(self._pending)

    def commit(self) -> None:
        """Return once every event added so far is durable. Until then none of them counts as recorded."""
        with self._lock:
            if self._pending and self._log:
                self._log.append(self._pending)
            self.committed += len(self.hand_over())

    def hand_over(self) -> list[tuple[str, bytes]]:
        """The records added so far, for a caller that commits them itself."""
        records, self._pending = self._pending, []
        return records


class Stream:
    def __init__(
        self, journal: Journal, stream_id: str, run_id: str | None, versions: Versions, last: Event | None = None
    ) -> None:
        self.id, self._journal, self._run_id, self._versions = stream_id, journal, run_id, versions
        self._last, self._held = last, 0
        self._salts: list[str] = []

    def add(self, payload: Payload, *, sign: bool = False) -> Event:
        """`sign` is for an event that must count even if no later one comes to vouch for it."""
        journal, last = self._journal, self._last
        # Many at once, since asking for them hands the interpreter to another thread.
        self._salts = self._salts or os.urandom(16 * _SALTS_AT_ONCE).hex(" ", 16).split()
        self._last = event = Event.seal(
            write_payload(payload, journal.blobs),
            journal.key if sign or payload.signed_by else None,
            stream_id=self.id,
            seq=last.seq + 1 if last else 0,
            type=payload.type,
            schema_version=payload.schema_version,
            run_id=self._run_id,
            versions=self._versions,
            prev_hash=last.hash if last else None,
            salt=self._salts.pop(),
        )
        self._held = journal.hold(event)
        return event

    def record(self, payload: Payload) -> Event:
        """Add an event and commit it."""
        event = self.add(payload)
        self.commit()
        return event

    def commit(self) -> None:
        """It costs nothing if a commit for many streams has made this one's events durable already."""
        if self._held > self._journal.committed:
            self._journal.commit()

"""Writing streams: events are chained as they are added, and many streams share one commit."""

import secrets
import time

from tracelake.core.errors import BadInput
from tracelake.stream.blobs import Blobs
from tracelake.stream.episode_events import Payload
from tracelake.stream.event import Event, Versions, is_identifier
from tracelake.stream.keys import SigningKey
from tracelake.stream.log.base import Log
from tracelake.stream.payloads import write_payload


class Journal:
    def __init__(self, log: Log, blobs: Blobs, key: SigningKey) -> None:
        self.blobs = blobs
        self.key = key
        self._log = log
        self._pending: list[tuple[str, bytes]] = []

    def new_stream(self, kind: str, run_id: str | None, versions: Versions | None = None) -> "Stream":
        if run_id is not None and not is_identifier(run_id):
            raise BadInput(f"{run_id!r} cannot be a run's id")
        # Ids that grow with time let a search for recent streams skip old files.
        stream_id = f"{kind}-{time.time_ns() // 10**6:011x}{secrets.token_hex(6)}"
        return Stream(self, stream_id, run_id, versions or Versions())

    def stream_after(self, last: Event) -> "Stream":
        """Take over a stream whose writer is gone."""
        return Stream(self, last.stream_id, last.run_id, last.versions, last)

    def hold(self, event: Event) -> None:
        self._pending.append((event.stream_id, event.encode()))

    def commit(self) -> None:
        """Return once every event added so far is durable. Until then none of them counts as recorded."""
        if sending := self._pending[:]:
            self._log.append(sending)
            del self._pending[: len(sending)]

    def hand_over(self) -> list[tuple[str, bytes]]:
        """The records added so far, for a caller that commits them itself."""
        records, self._pending = self._pending, []
        return records


class Stream:
    def __init__(
        self,
        journal: Journal,
        stream_id: str,
        run_id: str | None,
        versions: Versions,
        last: Event | None = None,
    ) -> None:
        self.id = stream_id
        self._journal = journal
        self._run_id = run_id
        self._versions = versions
        self._last = last

    def add(self, payload: Payload, *, sign: bool = False) -> Event:
        """`sign` is for an event that must count even if no later one comes to vouch for it."""
        self._last = Event.seal(
            write_payload(payload, self._journal.blobs),
            self._journal.key if sign or payload.signed_by else None,
            stream_id=self.id,
            seq=self._last.seq + 1 if self._last else 0,
            type=payload.type,
            schema_version=payload.schema_version,
            run_id=self._run_id,
            versions=self._versions,
            prev_hash=self._last.hash if self._last else None,
        )
        self._journal.hold(self._last)
        return self._last

    def record(self, payload: Payload) -> Event:
        """Add an event and commit it."""
        event = self.add(payload)
        self._journal.commit()
        return event

"""Who is alive. Heartbeats are signed like events, but travel in a log of their own, and are not kept."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from tracelake.core.errors import LogGap
from tracelake.stream.blobs import MemoryBlobs
from tracelake.stream.control_events import WorkerReported
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.journal import Journal
from tracelake.stream.log.base import Offsets
from tracelake.stream.log.embedded import EmbeddedLog
from tracelake.stream.watch import trusted_records

KEPT, _TRIM_EVERY = 2048, 256


class Heart:
    def __init__(self, home: Home, worker: str) -> None:
        self._log, self._journal = home.heartbeats, Journal(None, MemoryBlobs(), home.key)
        self._stream = self._journal.stream_named(worker)

    def prepare(self, report: WorkerReported) -> Event:
        """Apart from `send`, so that its time can be noted before anyone can answer it."""
        self._journal.hand_over()
        return self._stream.add(report)

    def send(self, beat: Event) -> None:
        self._log.append([(beat.stream_id, beat.encode())])
        # Kafka has its retention.
        if isinstance(self._log, EmbeddedLog) and beat.seq % _TRIM_EVERY == 0:
            self._log.trim(self._log.ends()[0] - KEPT)


@dataclass(frozen=True)
class Heard:
    event: Event
    report: WorkerReported
    monotonic: float

    @property
    def age(self) -> float:
        return time.monotonic() - self.monotonic


class Listener:
    def __init__(self, home: Home, *, from_earlier: bool = False) -> None:
        self._home = home
        self._began_at = home.heartbeats.ends()
        self._reached = self._oldest() if from_earlier else self._began_at

    def news(self) -> dict[str, Heard]:
        """Each worker's last. It is dated by this machine's clock, unless it was sent before the listening began."""
        found: dict[str, Heard] = {}
        try:
            for batch in self._home.heartbeats.scan(self._reached):
                for record in batch.records:
                    for event, report in trusted_records([record.value], [WorkerReported.type], self._home):
                        assert isinstance(report, WorkerReported)
                        is_earlier = record.offset < self._began_at[record.partition]
                        age = (datetime.now(UTC) - event.time).total_seconds() if is_earlier else 0
                        found[event.stream_id] = Heard(event, report, time.monotonic() - max(0, age))
                self._reached = batch.next_offsets
        except LogGap:
            self._reached = self._oldest()
        return found

    def _oldest(self) -> Offsets:
        return {part: max(held.start, held.stop - KEPT) for part, held in self._home.heartbeats.bounds().items()}

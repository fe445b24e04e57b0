"""A worker's heartbeats. They come from a thread, since one turn of a large model can outlast the lease."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tracelake.core.errors import LogUnavailable
from tracelake.core.recent import Recent
from tracelake.stream.control_events import WorkerReported
from tracelake.stream.heartbeats import Heart
from tracelake.stream.home import Home
from tracelake.stream.journal import new_stream_id


class Pulse:
    def __init__(self, home: Home, state: Callable[[], WorkerReported]) -> None:
        self._home, self._state, self.worker = home, state, new_stream_id("ctl")
        self._sent_at: Recent[int, float] = Recent(256)
        self._lock, self._due = threading.Lock(), threading.Event()
        self._is_for_the_record, self._is_stopping = False, False

    def hurry(self, *, on_record: bool = False) -> None:
        """Have the next one sent now, and with `on_record` also kept as an event."""
        self._is_for_the_record |= on_record
        self._due.set()

    def age_of(self, seq: int) -> float:
        with self._lock:
            return time.monotonic() - (self._sent_at.get(seq) or -math.inf)

    @contextmanager
    def beating(self) -> Iterator[None]:
        heart, record = Heart(self._home, self.worker), self._home.journal().stream_named(self.worker)

        def beat(report: WorkerReported) -> None:
            if self._is_for_the_record or report.left:
                self._is_for_the_record = False
                record.record(report)
            event = heart.prepare(report)
            with self._lock:
                self._sent_at.add(event.seq, time.monotonic())
            heart.send(event)
            # Orders are dated by it, so one that an outage has held up is of no use.
            if self.age_of(event.seq) > self._home.settings.fleet.heartbeat_seconds:
                self.hurry()

        def keep_beating() -> None:
            is_heard = True
            while True:
                self._due.wait(self._home.settings.fleet.heartbeat_seconds)
                self._due.clear()
                if self._is_stopping:
                    break
                is_heard = False
                with suppress(LogUnavailable):
                    beat(self._state())
                    is_heard = True
            # With the log away, a farewell would only delay the exit.
            if is_heard:
                with suppress(LogUnavailable):
                    beat(self._state().model_copy(update={"lane": None, "left": True}))

        self._is_for_the_record, self._is_stopping = True, False
        beat(self._state())
        (thread := threading.Thread(target=keep_beating, daemon=True)).start()
        try:
            yield
        finally:
            self._is_stopping = True
            self._due.set()
            thread.join()

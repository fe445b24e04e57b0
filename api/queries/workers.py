"""The workers of a home, as their heartbeats show them."""

import threading
from contextlib import suppress

from tracelake.core.errors import LogUnavailable
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.stream.control_events import WorkerReported
from tracelake.stream.heartbeats import Heard, Listener
from tracelake.stream.home import Home

_SHOWN_FOR_SECONDS = 600


class Workers:
    """It keeps listening, so that it can tell a silence by this machine's clock."""

    def __init__(self, home: Home) -> None:
        self._home, self._lock = home, threading.Lock()
        self._listener: Listener | None = None
        self._heard: dict[str, Heard] = {}

    def rows(self, snapshot: Snapshot) -> list[Row]:
        with self._lock:
            with suppress(LogUnavailable):
                # A home that never had a worker needs no log of heartbeats.
                if not self._listener and snapshot.tuples(
                    "SELECT 1 FROM events WHERE type = ? LIMIT 1", WorkerReported.type
                ):
                    self._listener = Listener(self._home, from_earlier=True)
                self._heard |= self._listener.news() if self._listener else {}
            self._heard = {name: each for name, each in self._heard.items() if each.age < _SHOWN_FOR_SECONDS}
            return [self._row(self._heard[name]) for name in sorted(self._heard)]

    def _row(self, heard: Heard) -> Row:
        report, is_silent = heard.report, heard.age > self._home.settings.fleet.lease_seconds
        states = {"left": report.left, "lost": is_silent, "waiting": report.waiting, "playing": report.playing}
        state = next((name for name, holds in states.items() if holds), "idle")
        load = {"playing": report.playing, "slots": report.slots, "refusals": [*report.refusals.values()]}
        return {"worker": heard.event.stream_id, "state": state, **load, "time": heard.event.time}

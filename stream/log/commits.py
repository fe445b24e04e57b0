"""Group commit: whatever threads and tasks hand in while one write is under way goes into the next."""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

from tracelake.core.errors import LogUnavailable, TracelakeError
from tracelake.stream.log.base import Log

_PAUSE_SECONDS = 0.25


class SharedCommits:
    def __init__(self, log: Log, timeout: float) -> None:
        self._log, self._timeout = log, timeout
        self._changed = threading.Condition(threading.Lock())
        self._waiting: list[tuple[str, bytes]] = []
        self._next: Future[None] | None = None
        self._closed = False
        self.unconfirmed = 0
        self._wrapped: tuple[Future[None], asyncio.Future[None]] | None = None
        self._writer = threading.Thread(target=self._write, name="tracelake-commits", daemon=True)
        self._writer.start()

    def submit(self, records: Sequence[tuple[str, bytes]]) -> Future[None]:
        """The future is done once these, and all before them, are durable. If it fails, they go with the next write."""
        with self._changed:
            if self._closed and records:
                raise TracelakeError("the recorder is closed")
            self._waiting += records
            self.unconfirmed += len(records)
            if self._closed:
                (nothing := Future[None]()).set_result(None)
                return nothing
            return self._next or self._ask_for_a_write()

    def on_this_loop(self, outcome: Future[None]) -> asyncio.Future[None]:
        """The tasks that wait for one write wake their loop once."""
        wrapped = self._wrapped
        if wrapped is None or wrapped[0] is not outcome or wrapped[1].get_loop() is not asyncio.get_running_loop():
            wrapped = self._wrapped = outcome, asyncio.wrap_future(outcome)
        return asyncio.shield(wrapped[1])

    def close(self) -> None:
        """After one more try at whatever is unconfirmed."""
        with self._changed:
            if not self._closed and not self._next:
                self._ask_for_a_write()
            self._closed = True
        self._writer.join()

    def _ask_for_a_write(self) -> Future[None]:
        self._next = Future()
        # Many wait on it, so none may cancel it.
        self._next.set_running_or_notify_cancel()
        self._changed.notify()
        return self._next

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._next or self._closed)
                records, outcome = self._waiting, self._next
                if outcome is None:
                    return
                self._waiting, self._next = [], None
            try:
                self._append(records)
            except Exception as error:
                with self._changed:
                    self._waiting[:0] = records
                outcome.set_exception(error)
            else:
                with self._changed:
                    self.unconfirmed -= len(records)
                outcome.set_result(None)

    def _append(self, records: list[tuple[str, bytes]]) -> None:
        deadline, warned = time.monotonic() + self._timeout, False
        while records:
            try:
                self._log.append(records)
                return
            except LogUnavailable as error:
                if time.monotonic() > deadline:
                    raise
                if not warned:
                    logging.getLogger("tracelake").warning("tracelake is waiting for its log: %s", error)
                warned = True
                time.sleep(_PAUSE_SECONDS)

"""Group commit: whatever threads and tasks hand in while one write is under way goes into the next."""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from tracelake.core.errors import LogUnavailable, TracelakeError
from tracelake.stream.log.base import Log

_PAUSE_SECONDS = 0.25


class _WaitingTasks:
    def __init__(self, outcome: Future[None], loop: asyncio.AbstractEventLoop) -> None:
        self.outcome, self.loop, self.are_woken = outcome, loop, False
        self.futures: list[asyncio.Future[None]] = []
        outcome.add_done_callback(self._tell_loop)

    def _tell_loop(self, _: object) -> None:
        # The loop may have closed.
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self.are_woken, error = True, self.outcome.exception()
        for future in self.futures:
            if not future.done():
                future.set_exception(error) if error else future.set_result(None)


class SharedCommits:
    def __init__(self, log: Log, timeout: float) -> None:
        self._log, self._timeout = log, timeout
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: list[tuple[str, bytes]] = []
        self._next: Future[None] | None = None
        self._closed = False
        self.unconfirmed = 0
        self._tasks: _WaitingTasks | None = None
        self._writer = threading.Thread(target=self._write, name="tracelake-commits", daemon=True)
        self._writer.start()

    def submit(self, records: Sequence[tuple[str, bytes]]) -> Future[None]:
        """The future is done once these, and all before them, are durable. If it fails, they go with the next write."""
        with self._lock:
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
        tasks, loop = self._tasks, asyncio.get_running_loop()
        if tasks is None or tasks.outcome is not outcome or tasks.loop is not loop or tasks.are_woken:
            tasks = self._tasks = _WaitingTasks(outcome, loop)
        # Each has its own, since a task that is cancelled cancels it.
        tasks.futures.append(future := loop.create_future())
        return future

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
